"""The queue of training tasks. One runs at a time; a preempted task later restarts from the served model."""

from collections.abc import Collection

from rcmodel.io.state_file import State
from rcmodel.runtime.actions.protocol import Action
from rcmodel.runtime.diagnostic_loss import DiagnosticLoss
from rcmodel.runtime.policy import Policy
from rcmodel.runtime.tasks import PRIORITY, Candidate, Cause, TrainingTask


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._context = policy, policy.context
        self._tasks: dict[Cause, TrainingTask] = {}
        self.task: TrainingTask | None = None  # the entry of `_tasks` that `_action` serves
        self._action: Action | None = None

    @property
    def is_repairing(self) -> bool:
        return "damage" in self._tasks

    def add_task(self, task: TrainingTask, replaces_idle: bool = False) -> bool:
        """Queue `task`, and return whether its cause is new. Hardening also trains on shifted images."""
        queued = self._tasks.get(task.cause)
        if queued:
            queued.is_confirmed |= task.is_confirmed
        is_covered = queued and not (replaces_idle and not self._policy.has_work(queued))
        if is_covered or (task.cause == "shift" and "attack" in self._tasks):
            return False
        if task.cause == "attack":  # a weak attack is first detected as a shift
            self._tasks.pop("shift", None)
        if self._context.settings.fine_tune and self._context.has_replay:
            task.update_id = task.update_id or f"{task.cause} {self._context.versions.current.number}"
            self._tasks[task.cause] = task
        return True

    def select_action(self) -> Action | None:
        """Return the action of the highest-priority task that has work, which becomes `task`."""
        ready = [task for task in self._tasks.values() if self._policy.has_work(task)]
        if (task := max(ready, key=lambda task: PRIORITY[task.cause], default=None)) and task is not self.task:
            self.task, self._action = task, self._policy.create_training_action(task)
            if self._action is None:
                self.finish_task()
        return self._action if task else None

    def start_repair(self, diagnostic: DiagnosticLoss) -> Action:
        if not (self.is_repairing and self._action):
            self.task = TrainingTask("damage", 0, epsilon=self._context.versions.current.model.adversarial)
            self._tasks["damage"], self._action = self.task, self._policy.create_repair_action(self.task, diagnostic)
        return self._action

    def finish_task(self) -> None:
        self._tasks = {cause: task for cause, task in self._tasks.items() if task is not self.task}
        self.task = self._action = None

    def follow_class_change(self, candidate: Candidate, update_id: str) -> None:
        """Queue the candidate's next task, which takes over the classes that an earlier task was still learning."""
        self.task = self._action = None
        if tasks := [task for task in (self._tasks.pop("classes", None), candidate.next_task) if task]:
            names = {name for task in tasks for name in task.classes}.intersection(candidate.model.classes)
            novel = sorted(names.intersection(name for task in tasks for name in task.novel_classes))
            task = TrainingTask("classes", tasks[0].since, sorted(names), tasks[-1].epsilon, novel, update_id=update_id)
            task.fitted_count = sum(earlier.fitted_count for earlier in tasks)
            self.add_task(task)

    def cancel_update(self, update_id: str, classes: Collection[str]) -> None:
        """Remove the tasks of an undone update, and those that concern a class which is not in `classes`."""
        self.task = self._action = None
        self._tasks.pop("damage", None)
        tasks = self._tasks.items()
        self._tasks = {cause: t for cause, t in tasks if t.update_id != update_id and set(t.classes) <= set(classes)}

    def state_dict(self) -> State:
        return {
            "queued_tasks": [task.state_dict() for task in self._tasks.values() if task is not self.task],
            "task": self.task and self.task.state_dict(),
            "action": self._action and self._action.state_dict(),
        }

    def load_state_dict(self, state: State, diagnostic: DiagnosticLoss | None) -> None:
        self._tasks = {task["cause"]: TrainingTask(**task) for task in state["queued_tasks"]}
        if state["task"]:
            self._tasks[state["task"]["cause"]] = self.task = task = TrainingTask(**state["task"])
            if task.cause == "damage" and diagnostic:
                self._action = self._policy.create_repair_action(task, diagnostic)
            else:
                self._action = self._policy.create_training_action(task)
            if self._action:
                self._action.load_state_dict(state["action"])
