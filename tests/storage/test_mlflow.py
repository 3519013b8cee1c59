"""MLflow as a tracker, with a SQLite store in the test's folder."""

import os
from pathlib import Path

import pytest

import reinforge as rf
from reinforge.storage.trackers import MLflow
from tests.support import quick

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mlflow")]


@pytest.fixture(autouse=True)
def _no_server(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One store serves most tests, since making its tables takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('store') / 'mlflow.db'}"


def only_run(uri, experiment):
    import mlflow

    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, run


def test_a_run_stays_one_when_it_is_resumed_from_another_folder(monkeypatch, tmp_path):
    trackers = [{"name": "mlflow", "tags": {"team": "heat"}}]
    rf.train(quick(trackers=trackers, steps=64, engine="eager", run_dir="run", algorithm={"gamma": 0.9}))
    monkeypatch.chdir("run")
    rows = rf.resume(tmp_path / "run", steps=96).metrics
    client, run = only_run(f"sqlite:///{tmp_path / 'mlflow.db'}", "reinforge")
    history = client.get_metric_history(run.info.run_id, "entropy")
    assert [(it.step, it.value) for it in history] == [(row["steps"], row["entropy"]) for row in rows]
    assert (run.data.params["algorithm.gamma"], run.data.params["steps"], run.data.tags["steps"]) == ("0.9", "64", "96")
    assert (run.info.status, run.info.run_name, run.data.tags["team"]) == ("FINISHED", "run", "heat")


def test_names_that_mlflow_rejects_stay_distinct(store):
    names = ["info/cost [€]", "info/cost [$]", "info/../up", "/info//", "x" * 300, "x" * 301, "info/größe"]
    tracker = MLflow("names", store)
    tracker.start(Path(), {"env_args": {"a(b)": "y" * 7000}})
    tracker.write(
        {"steps": 1, "engine": "eager", "loss": float("nan")} | {name: 2 + at for at, name in enumerate(names)}
    )
    _, run = only_run(store, "names")
    assert sorted(run.data.metrics.values()) == list(range(1, 9))
    assert (run.data.metrics["info/größe"], len(run.data.params)) == (8, 1)


def test_a_failing_store_costs_one_warning_and_a_failed_run_is_marked(store, caplog):
    tracker = MLflow("failing", store)
    tracker.start(Path(), {})
    client, run = only_run(store, "failing")
    try:
        raise rf.EnvError("fell over")
    except rf.EnvError:
        tracker.close()
    assert client.get_run(run.info.run_id).info.status == "FAILED"
    client.delete_run(run.info.run_id)
    tracker.write({"steps": 1})
    tracker.write({"steps": 2})
    assert caplog.text.count("MLflow is missing") == 1


def test_a_wrong_store_is_refused_and_telemetry_is_off(monkeypatch):
    import mlflow  # noqa: F401 - imported while the variable is still set

    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    with pytest.raises(rf.SettingsError, match="trackers: mlflow could not start"):
        rf.train(quick(trackers=[{"name": "mlflow", "uri": "nonsense://here"}], engine="eager"))
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
