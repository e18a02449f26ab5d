import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from html.parser import HTMLParser

import pandas
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats
from support import approx, blobs, normal_mean, small_net, small_stream

import pyro_cl as cl

METHODS = {"plain": cl.Finetune(epochs=5, lr=0.01), "mixture": cl.VCL(cl.Mixture(2), epochs=5)}


def figures(report):
    return report.runs().drop(columns="seconds")


@pytest.fixture(scope="module")
def report():
    return cl.compare(small_net(2), METHODS, small_stream(), seeds=3)


def test_the_table_has_means_and_intervals_and_differences_are_paired(report):
    nlls = {
        name: [cl.run(small_net(2), method, small_stream(), seed).nll for seed in range(3)]
        for name, method in METHODS.items()
    }
    row, gap = report.table().loc["plain"], report.differences().loc["mixture"]
    assert (row.nll - row.nll_ci, row.nll + row.nll_ci) == approx(
        tuple(stats.ttest_1samp(nlls["plain"], 0).confidence_interval())
    )
    paired = stats.ttest_rel(nlls["mixture"], nlls["plain"]).confidence_interval()
    assert (gap.nll - gap.nll_ci, gap.nll + gap.nll_ci) == approx(tuple(paired))
    assert row.parameters == 4 * 6 + 6 + 2 * (6 * 2 + 2)


def test_settings_are_chosen_on_validation_data_alone():
    stream = small_stream(validation=0.3)
    for task in stream:
        task.test.y.copy_(1 - task.test.y)  # On these, the settings that learn nothing would win.
    found = cl.compare(small_net(2), {"tuned": cl.grid(cl.Finetune(epochs=30), lr=[1e-9, 0.03])}, stream, seeds=2)
    assert found.selection()[["settings", "chosen"]].to_numpy().tolist() == [["lr=1e-09", False], ["lr=0.03", True]]
    assert found.table().loc["tuned", "acc"] < 0.2


def fragile(action):
    @dataclasses.dataclass(frozen=True)
    class Fragile(cl.Finetune):  # Local, like a class in a notebook cell: no worker can import it.
        def update(self, model, state, episode):
            action()
            return super().update(model, state, episode)

    return Fragile(epochs=5, lr=0.01)


def test_a_failed_run_is_reported_and_a_repeat_runs_only_what_is_missing(tmp_path):
    calls = []

    def fail_once():
        calls.append(1)
        if len(calls) == 1:
            raise RuntimeError("out of luck")

    methods = {"fragile": fragile(fail_once), "plain": METHODS["plain"]}
    first = cl.compare(small_net(2), methods, small_stream(), seeds=2, out=tmp_path)
    assert first.failures.to_numpy().tolist() == [["fragile", 0, "test", "RuntimeError: out of luck"]]
    assert first.table()["seeds"].tolist() == [1, 2]
    second = cl.compare(small_net(2), methods, small_stream(), seeds=2, out=tmp_path)
    assert (len(calls), len(second.failures), second.table()["seeds"].tolist()) == (5, 0, [2, 2])
    with pytest.raises(ValueError, match="different experiment"):
        cl.compare(small_net(2), METHODS, small_stream(), seeds=2, out=tmp_path)


def test_local_processes_give_the_serial_results_and_outlive_a_dead_worker(report):
    methods = METHODS | {"fatal": fragile(lambda: os._exit(1))}
    found = cl.compare(small_net(2), methods, small_stream(), seeds=[1], workers=2)
    pandas.testing.assert_frame_equal(
        figures(found), figures(report).query("seed == 1").reset_index(drop=True), check_exact=True
    )
    assert "worker process died" in found.failures["error"].item()


def test_a_dask_cluster_gives_the_serial_results_when_a_worker_is_killed(report, tmp_path):
    distributed = pytest.importorskip("distributed")
    common = ["--scheduler-file", str(tmp_path / "scheduler.json"), "--host", "127.0.0.1", "--no-dashboard"]
    commands = [["scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0"]] + [
        ["worker", "--no-nanny", "--nthreads", "2"]
    ] * 2
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *c, *common], cwd=tmp_path, stderr=subprocess.DEVNULL)
        for c in commands
    ]
    started = tmp_path / "started"

    def signal_and_wait():
        with started.open("a") as file:
            print(os.getpid(), file=file)
        time.sleep(0.3)

    def kill_a_busy_worker():
        deadline = time.monotonic() + 120
        while not (started.exists() and started.read_text()) and time.monotonic() < deadline:
            time.sleep(0.02)
        next(p for p in processes if str(p.pid) == started.read_text().split()[0]).kill()

    try:
        with distributed.Client(scheduler_file=str(tmp_path / "scheduler.json"), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            threading.Thread(target=kill_a_busy_worker, daemon=True).start()
            methods = METHODS | {"plain": fragile(signal_and_wait)}
            found = cl.compare(small_net(2), methods, small_stream(), seeds=3, client=client, out=tmp_path / "out")
        assert found.failures.to_numpy().tolist() == []
        assert sum(process.poll() is not None for process in processes) == 1
    finally:
        for process in processes:
            process.kill()
            process.wait()
    pandas.testing.assert_frame_equal(figures(found), figures(report), check_exact=True)
    assert len(list(tmp_path.glob("out/runs/*/result.json"))) == 6


def test_users_names_stay_text_in_the_page_and_the_spreadsheet(tmp_path):
    names = ["<script>alert(1)</script>", "=1+1", "_$\\bad$/../x"]
    cl.compare(small_net(2), dict.fromkeys(names, METHODS["plain"]), small_stream(), seeds=1, out=tmp_path)
    tags, texts = [], []
    reader = HTMLParser()
    reader.handle_starttag, reader.handle_data = lambda *tag: tags.append(tag), texts.append
    reader.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert set(names) <= set(texts)
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert all(dict(attributes)["src"].startswith("data:") for tag, attributes in tags if tag == "img")
    assert pandas.read_csv(tmp_path / "table.csv")["method"].tolist() == [names[0], "'=1+1", names[2]]


def test_each_picture_draws_the_right_numbers_on_the_axes_that_it_is_given(report):
    def drawn(draw, *args, **options):
        ax = Figure().subplots()
        assert draw(*args, ax=ax, **options) is ax
        return ax

    result = report.results["mixture"][0]
    assert drawn(cl.plots.accuracy, result).lines[-1].get_ydata()[-1] == approx(result.acc)
    assert drawn(cl.plots.accuracy, report).lines[0].get_ydata()[-1] == approx(report.table().loc["plain", "acc"])
    assert (drawn(cl.plots.matrix, result).images[0].get_array() == result.accuracy_matrix).all()
    assert drawn(cl.plots.elbo, result).lines[2].get_ydata()[0] == result.logs[0][0]["kl"]
    assert len(drawn(cl.plots.reliability, result).collections[0].get_offsets()) == (result.bins[:, 0] > 0).sum()

    posterior = cl.Guide(normal_mean, cl.Mixture(2), args=(torch.ones(3),)).posterior()
    total, *components = drawn(cl.plots.site, posterior, "mean").lines
    values, density = (torch.as_tensor(side).float() for side in total.get_data())
    assert torch.allclose(density, posterior["mean"].log_prob(values).exp(), atol=1e-3)
    assert len(components) == 2

    x = blobs()[0][:, :1]
    prediction = cl.Learner(cl.BayesianNet(cl.MLP([1, 1]), "gaussian"), METHODS["plain"]).update(x, x).predict(x)
    band = drawn(cl.plots.bands, x, prediction).collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == approx(prediction.interval(0.9)[1].max())
    assert all("<table" in shown._repr_html_() for shown in (result, report, posterior))


def test_a_folder_from_before_a_setting_existed_still_resumes(tmp_path):
    first = cl.compare(small_net(2), METHODS, small_stream(), seeds=1, out=tmp_path)
    claim = json.loads((tmp_path / "experiment.json").read_text())
    for (method,) in claim["method"].values():
        del method["compile"]
    (tmp_path / "experiment.json").write_text(json.dumps(claim))
    assert cl.compare(small_net(2), METHODS, small_stream(), seeds=1, out=tmp_path).runs().equals(first.runs())
    with pytest.raises(ValueError, match="its method plain epochs is 5, not 6"):
        cl.compare(small_net(2), METHODS | {"plain": cl.Finetune(epochs=6, lr=0.01)}, small_stream(), 1, out=tmp_path)
