"""The SQLite database of images, labels, events, versions and rates."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rcmodel.errors import InputError
from rcmodel.io.json_conversion import format_json
from rcmodel.runtime import Event
from rcmodel.server.image_codec import StoredImage

Row = dict[str, Any]

SCHEMA_VERSION = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE images (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, time REAL NOT NULL, answer TEXT NOT NULL,
    given_label TEXT, is_queried INTEGER NOT NULL DEFAULT 0, is_pinned INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX images_by_pin ON images (is_pinned, sequence);
CREATE TABLE contents (
    sequence INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE, encoding TEXT NOT NULL, content BLOB NOT NULL
);
CREATE TABLE label_log (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, id TEXT NOT NULL, label TEXT, class_group TEXT
);
CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, version INTEGER NOT NULL, event TEXT NOT NULL
);
CREATE TABLE versions (version INTEGER PRIMARY KEY, time REAL NOT NULL, classes TEXT NOT NULL);
CREATE TABLE checkpoint (
    key INTEGER PRIMARY KEY CHECK (key = 0), file_name TEXT NOT NULL, label_sequence INTEGER NOT NULL,
    model_digest TEXT NOT NULL
);
CREATE TABLE counts (time INTEGER, outcome TEXT, count INTEGER NOT NULL, PRIMARY KEY (time, outcome)) WITHOUT ROWID;
CREATE TABLE watched_files (path BLOB PRIMARY KEY, signature TEXT NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
ID_FILTER = "WHERE id IN (SELECT value FROM json_each(?))"
OUTCOMES = "answered", "rejected", "unreadable", "corrected"
COUNT_INTERVAL, COUNT_RETENTION = 5, 24 * 3600  # seconds
MAX_EVENT_COUNT = 10_000
MAX_PINNED_FRACTION = 0.8  # of the budget; the remainder holds the images that have no label yet
WAL_BYTES = 8 << 20


class StorageError(OSError):
    """A transaction was rolled back, because the disk or the budget is full or the disk failed."""


class UnknownImageError(InputError):
    def __init__(self, image_id: str) -> None:
        super().__init__(f"no stored image has id={image_id!r}; unlabeled images are evicted oldest first")


class Checkpoint(NamedTuple):
    file_name: str
    label_sequence: int  # of the last entry of the label log that the file includes
    model_digest: str  # of the model file that the state started from


class LabelEntry(NamedTuple):
    id: str
    label: str | None  # None withdraws the image's label
    group: str | None = None


def get_outcome(answer: Row) -> str:
    return "unreadable" if "error" in answer else "answered" if answer["level"] == 0 else "rejected"


class Database:
    """Thread-safe. An image that was ever labeled is pinned; the others are evicted to stay within `budget_bytes`."""

    def __init__(self, path: Path, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._lock = threading.RLock()
        try:
            self._connection = sqlite3.connect(path, check_same_thread=False, autocommit=True)
            if (schema_version := self._read_value("PRAGMA user_version")) > SCHEMA_VERSION:
                raise InputError(f"{path} has schema version {schema_version}; upgrade rckernels to open it")
            for pragma in ("journal_mode = WAL", f"journal_size_limit = {WAL_BYTES}", "foreign_keys = ON"):
                self._connection.execute(f"PRAGMA {pragma}")
            if not schema_version:
                self._connection.executescript(SCHEMA)
            self._page_bytes = self._read_value("PRAGMA page_size")
            self.label_count = self._read_value("SELECT count(given_label) FROM images WHERE is_pinned = 1")
            self._pinned_bytes = self._read_value(
                "SELECT total(length(content)) FROM images JOIN contents USING (sequence) WHERE is_pinned = 1"
            )
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot open the database {path}: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def get_used_bytes(self) -> int:
        return self._page_bytes * (self._read_value("PRAGMA page_count") - self._read_value("PRAGMA freelist_count"))

    def add_images(self, answers: Sequence[Row], images: Sequence[StoredImage]) -> None:
        with self._begin_transaction() as connection:
            for answer, image in zip(answers, images, strict=True):
                values = answer["id"], time.time(), format_json(answer)
                sequence = connection.execute(
                    "INSERT INTO images (id, time, answer) VALUES (?, ?, ?)", values
                ).lastrowid
                connection.execute("INSERT INTO contents VALUES (?, ?, ?)", (sequence, *image))
            self._count_outcomes(map(get_outcome, answers))
            oldest = "SELECT min(sequence) FROM images WHERE is_pinned = 0"
            while self.get_used_bytes() > self.budget_bytes:
                if not connection.execute(f"DELETE FROM images WHERE sequence = ({oldest})").rowcount:
                    break

    def add_unreadable_count(self, count: int) -> None:
        with self._begin_transaction():
            self._count_outcomes(["unreadable"] * count)

    def get_image(self, image_id: str) -> StoredImage:
        query = "SELECT encoding, content FROM images JOIN contents USING (sequence) WHERE id = ?"
        if not (rows := self._read_rows(query, image_id)):
            raise UnknownImageError(image_id)
        return StoredImage(*rows[0])

    def list_recent_images(self, count: int) -> list[Row]:
        return self._list_images("ORDER BY sequence DESC LIMIT ?", count)

    def list_labeled_images(self, count: int) -> list[Row]:
        """Return the images that have a label, the most recently labeled first."""
        latest = "SELECT id, max(sequence) AS position FROM label_log GROUP BY id"
        clause = f"JOIN ({latest}) USING (id) WHERE given_label IS NOT NULL ORDER BY position DESC LIMIT ?"
        return self._list_images(clause, count)

    def find_images(self, image_ids: Sequence[str]) -> list[Row]:
        return self._list_images(ID_FILTER, json.dumps(image_ids))

    def mark_queried(self, image_ids: Sequence[str]) -> None:
        with self._begin_transaction() as connection:
            connection.executemany("UPDATE images SET is_queried = 1 WHERE id = ?", zip(image_ids))

    def add_labels(self, entries: Iterable[LabelEntry]) -> None:
        """Store all `entries` or none, and return once they are synced to disk."""
        query = "SELECT given_label, is_pinned, length(content), answer FROM images JOIN contents USING (sequence)"
        with self._lock:
            label_count, pinned_bytes = self.label_count, self._pinned_bytes
            with self._begin_transaction(is_durable=True) as connection:
                for entry in entries:
                    if not (rows := self._read_rows(f"{query} WHERE id = ?", entry.id)):
                        raise UnknownImageError(entry.id)
                    previous_label, is_pinned, byte_count, answer = rows[0]
                    if entry.label == previous_label and entry.group is None:  # a retried request counts once
                        continue
                    label_count += (entry.label is not None) - (previous_label is not None)
                    if not is_pinned:
                        pinned_bytes += byte_count
                        self._check_pinned_bytes(pinned_bytes)
                        if get_outcome(answer := json.loads(answer)) == "answered" and answer["label"] != entry.label:
                            self._count_outcomes(["corrected"])
                    connection.execute("INSERT INTO label_log VALUES (NULL, ?, ?, ?, ?)", (time.time(), *entry))
                    connection.execute("UPDATE images SET given_label = ?2, is_pinned = 1 WHERE id = ?1", entry[:2])
            self.label_count, self._pinned_bytes = label_count, pinned_bytes

    def get_last_label_sequence(self) -> int:
        return self._read_value("SELECT coalesce(max(sequence), 0) FROM label_log")

    def read_label_log(self, after_sequence: int, count: int) -> list[tuple[int, bool, LabelEntry]]:
        """Return the sequence number, whether its image was offered for review, and the entry."""
        query = """SELECT log.sequence, is_queried, id, label, class_group FROM label_log AS log JOIN images USING (id)
            WHERE log.sequence > ? ORDER BY log.sequence LIMIT ?"""
        return [(row[0], bool(row[1]), LabelEntry(*row[2:])) for row in self._read_rows(query, after_sequence, count)]

    def get_checkpoint(self) -> Checkpoint | None:
        rows = self._read_rows("SELECT file_name, label_sequence, model_digest FROM checkpoint")
        return Checkpoint(*rows[0]) if rows else None

    def commit_history(
        self, version: int, classes: Sequence[str], events: Sequence[Event], checkpoint: Checkpoint | None
    ) -> None:
        """Store `events`, and switch to `checkpoint` in the same transaction."""
        with self._begin_transaction(is_durable=True) as connection:
            rows = [(time.time(), version, format_json(event.as_json())) for event in events]
            connection.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?)", rows)
            connection.execute(
                "DELETE FROM events WHERE sequence <= (SELECT max(sequence) FROM events) - ?", [MAX_EVENT_COUNT]
            )
            if checkpoint:
                connection.execute("REPLACE INTO checkpoint VALUES (0, ?, ?, ?)", checkpoint)
                values = version, time.time(), json.dumps(classes)
                connection.execute("INSERT OR IGNORE INTO versions VALUES (?, ?, ?)", values)

    def list_events(self, count: int) -> list[Row]:
        rows = self._read_rows(
            "SELECT sequence, time, version, event FROM events ORDER BY sequence DESC LIMIT ?", count
        )
        return [{"id": row[0], "time": row[1], "version": row[2], **json.loads(row[3])} for row in rows]

    def get_version(self, version: int) -> Row:
        rows = self._read_rows("SELECT time, classes FROM versions WHERE version = ?", version)
        return {"version": version} | ({"time": rows[0][0], "classes": json.loads(rows[0][1])} if rows else {})

    def get_rates(self, duration: int, bucket_count: int) -> list[Row]:
        """Return the count of each outcome in `bucket_count` intervals that cover the last `duration` seconds."""
        step = COUNT_INTERVAL * max(1, round(duration / bucket_count / COUNT_INTERVAL))
        start = (int(time.time()) // step - bucket_count + 1) * step
        buckets = [{"time": start + index * step, **dict.fromkeys(OUTCOMES, 0)} for index in range(bucket_count)]
        query = "SELECT (time - ?1) / ?2, outcome, sum(count) FROM counts WHERE time >= ?1 AND time < ?3 GROUP BY 1, 2"
        for index, outcome, count in self._read_rows(query, start, step, start + bucket_count * step):
            buckets[index][outcome] = count
        return buckets

    def get_watched_files(self) -> dict[bytes, str]:
        return dict(self._read_rows("SELECT path, signature FROM watched_files"))

    def update_watched_files(self, added: dict[bytes, str], removed: Iterable[bytes]) -> None:
        with self._begin_transaction() as connection:
            connection.executemany("REPLACE INTO watched_files VALUES (?, ?)", added.items())
            connection.executemany("DELETE FROM watched_files WHERE path = ?", zip(removed))

    def _check_pinned_bytes(self, pinned_bytes: int) -> None:
        if pinned_bytes > MAX_PINNED_FRACTION * self.budget_bytes:
            raise StorageError(
                f"labeled images fill {MAX_PINNED_FRACTION:.0%} of the disk budget of {self.budget_bytes >> 20} MB; "
                "restart the server with a larger --disk-budget"
            )

    def _count_outcomes(self, outcomes: Iterable[str]) -> None:
        now = int(time.time()) // COUNT_INTERVAL * COUNT_INTERVAL
        query = "INSERT INTO counts VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET count = count + 1"
        self._connection.executemany(query, ((now, outcome) for outcome in outcomes))
        self._connection.execute("DELETE FROM counts WHERE time < ?", [now - COUNT_RETENTION])

    def _list_images(self, clause: str, *parameters: object) -> list[Row]:
        rows = self._read_rows(f"SELECT answer, time, given_label FROM images {clause}", *parameters)
        return [json.loads(answer) | {"time": timestamp, "given_label": label} for answer, timestamp, label in rows]

    def _read_rows(self, query: str, *parameters: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(query, parameters).fetchall()

    def _read_value(self, query: str) -> Any:
        return self._read_rows(query)[0][0]

    @contextmanager
    def _begin_transaction(self, is_durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Every commit survives a crash of the process. A durable one also survives a power failure."""
        with self._lock:
            try:
                self._connection.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
                self._connection.execute("BEGIN IMMEDIATE")
                yield self._connection
                self._connection.execute("COMMIT")
            except sqlite3.OperationalError as error:
                raise StorageError(f"cannot write to the state directory: {error}") from error
            finally:
                if self._connection.in_transaction:
                    self._connection.execute("ROLLBACK")
