import threading

import httpx2

from rcmodel.server import demo, launcher


def test_demo_serves_frames_of_the_simulated_camera(cli, monkeypatch, wait_until):
    for name, value in {"TRAINING_IMAGE_COUNT": 12, "EPOCH_COUNT": 1, "FRAME_INTERVAL": 0.01}.items():
        monkeypatch.setattr(demo, name, value)
    results, run = {}, launcher.Server.run

    def run_and_query(server):
        (thread := threading.Thread(target=run, args=[server])).start()
        try:
            with httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as client:
                results["images"] = wait_until(lambda: client.get("/images").json())
                results["status"] = client.get("/status").json()
        finally:
            server.stop()
            thread.join()

    monkeypatch.setattr(launcher.Server, "run", run_and_query)
    assert cli("serve", "--demo", "--port", 0, "--device", "cpu").status == 0
    assert results["images"][-1]["path"] == "frame-00000.jpg"
    assert set(results["status"]["classes"]) == set(demo.KNOWN_CLASSES)
    assert results["status"]["requires_approval"]
