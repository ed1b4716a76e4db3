import random
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tdmer.experiment import Monitor
from tdmer.experiment._run import Run
from tdmer.learners import LEARNERS


def column(results, key):
    return [task[key] for task in results["tasks"]]


def assert_same_weights(first, second):
    states = [run.learner.state_dict() for run in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("learner", "memory"),
    [("replay", {"codec": "raw"}), ("icarl", {"codec": "raw"}), ("replay", {"raw_fraction": 0})],
    ids=["replay", "icarl", "coded-only"],
)
def test_replay_prevents_forgetting(plan, learner, memory):
    settings = {"epoch_scale": 0.06, "memory": 48, "classes": 4}
    forgetful = Run(plan(learner="finetune", **settings)).complete()
    results = Run(plan(learner=learner, **settings, **memory)).complete()
    assert results["softmax"]["last"] > max(90, forgetful["softmax"]["last"] + 20)
    assert results["nme"]["last"] > 90


def test_the_memory_is_shared_out_anew_after_each_task(plan):
    results = Run(plan()).complete()
    # A class gets 12, 6 and 4 images' bytes. A fifth is raw, and codes of 42 bytes fill the rest:
    # 2 + 45 (but a class has only 40 images), then 1 + 22, then 1 + 13.
    assert column(results, "raw") == [2 * 2, 4 * 1, 6 * 1]
    assert column(results, "coded") == [2 * 38, 4 * 22, 6 * 13]
    assert column(results, "bytes") == [3960, 4464, 4428]
    assert column(results, "budget_bytes") == [24 * 192] * 3
    # Two epochs of 80 new images, 8 decoded copies and the exemplars, 16 to a step.
    assert column(results, "updates") == [2 * 6, 2 * 11, 2 * 12]


def test_a_budget_per_class_grows(plan):
    results = Run(plan(codec="raw", memory=None, memory_per_class=3)).complete()
    assert column(results, "raw") == [6, 12, 18]
    assert column(results, "budget_bytes") == [6 * 192, 12 * 192, 18 * 192]


@pytest.mark.parametrize(("memory", "updates"), [(24, [10, 14, 14]), (200, [10, 20, 30])])
def test_equal_updates_match_the_raw_baseline(plan, memory, updates):
    raw = Run(plan(codec="raw", memory=memory)).complete()
    coded = Run(plan(equal_updates=True, memory=memory)).complete()
    assert column(coded, "updates") == column(raw, "updates") == updates


def test_finetuning_has_no_memory_whatever_the_codec(plan):
    results = Run(plan(learner="finetune", memory="1B")).complete()
    assert results["nme"] is None
    assert column(results, "bytes") == column(results, "budget_bytes") == [0, 0, 0]
    assert column(results, "updates") == [10, 5, 5]


def test_the_first_exemplar_is_herded_on_the_trained_features(plan):
    run = Run(plan(codec="raw"))
    run.learn_next_task()
    train = run.plan.dataset.train
    images = train.images[train.classes == run.plan.class_order[0]]
    features = run.learner.eval()((images / 255 - 0.5) / 0.25).features
    features = features / features.norm(dim=1, keepdim=True)
    closest = (features - features.mean(0)).norm(dim=1).argmin()
    assert torch.equal(run.memory.batch(torch.tensor([0]))[0][0], images[closest])


def test_the_seed_alone_decides_a_run_and_global_state_is_untouched(plan):
    def global_state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    runs = []
    for global_seed, seed in enumerate([1, 1, 2]):
        torch.manual_seed(global_seed)
        before = global_state()
        runs.append(Run(plan(seed=seed, classes=4)))
        runs[-1].complete()
        assert global_state() == before
    assert_same_weights(runs[0], runs[1])
    assert not torch.equal(runs[0].learner.model.head.weight, runs[2].learner.model.head.weight)


def test_prototypes_from_raw_exemplars_alone(plan):
    assert Run(plan(classes=2, raw_fraction=0)).complete()["nme"] is not None
    assert Run(plan(classes=2, raw_fraction=0, nme_raw_only=True)).complete()["nme"] is None


def test_a_run_without_heads_learns_the_same_in_less_arithmetic(plan):
    runs = [Run(plan(classes=4, heads=heads)) for heads in (True, False)]
    full, short = (run.complete() for run in runs)
    assert_same_weights(*runs)
    assert full["ridge"] and short["ridge"] is short["nme"] is None
    assert short["softmax"] == full["softmax"]
    assert short["arithmetic"]["multiply_adds"] < full["arithmetic"]["multiply_adds"]


def test_a_last_batch_of_one_image_trains_on_a_map_of_one_pixel(plan):
    run = Run(plan(classes=2, backbone="resnet18", stem="7x7", codec="raw", batch_size=79))
    assert column(run.complete(), "updates") == [2 * 2]


def test_joint_training_sees_all_classes_so_far(plan):
    assert column(Run(plan(learner="joint")).complete(), "updates") == [2 * 5, 2 * 10, 2 * 15]


def test_acil_reports_its_matrix_and_foster_its_student(plan):
    assert column(Run(plan(learner="acil")).complete(), "statistics_bytes") == [8 * 32 * 32] * 3
    results = Run(plan(learner="foster", classes=4)).complete()
    assert results["student"]["curve"][0] == results["softmax"]["curve"][0]
    first, second = column(results, "parameters")
    assert second == 2 * (first - 2 * 65) + 4 * 129  # two backbones under one head


@pytest.mark.parametrize("order", ["c, a,b", [2, 0, 1], "2,0,1", ["c", "a", "b"], "[2, 0, 1]"])
def test_the_class_order_may_be_a_list(plan, order):
    assert plan(class_order=order).class_order == [2, 0, 1]


def test_the_class_order_has_its_own_seed(plan):
    assert (
        plan(class_order="7", seed=3).class_order
        == np.random.RandomState(7).permutation(6).tolist()
    )


def test_a_memory_stage_sees_the_exemplars_of_all_classes(plan, monkeypatch):
    seen = []

    class Balanced(LEARNERS["replay"]):
        def stages(self, task):
            (main,) = super().stages(task)

            def loss(outputs, batch):
                seen.extend(batch.labels.tolist())
                return main.loss(outputs, batch)

            extra = replace(main, name="balance", pool="memory", loss=loss)
            return [main, extra] if task.index else [main]

    class LastEpoch(Monitor):
        def epoch_started(self, *_):
            seen.clear()

    monkeypatch.setitem(LEARNERS, "balanced", Balanced)
    Run(plan(learner="balanced", codec="raw", classes=4), LastEpoch()).complete()
    assert sorted(seen) == sorted([0, 1, 2, 3] * 6)


def test_the_announced_work_is_the_work_done(plan):
    class Counter(Monitor):
        done = passes = 0

        def work_planned(self, images):
            totals.append(self.done + self.passes + images)

        def passes_finished(self, images):
            self.passes += images

        def step_finished(self, images):
            self.done += images

    totals, counter = [], Counter()
    Run(plan(), counter).complete()
    assert totals == [counter.done + counter.passes] * 3
    assert counter.done == 2 * (88 + 168 + 180)
    # Each new image is herded, each exemplar seen twice, and each test image so far scored.
    assert counter.passes == pytest.approx((240 + 2 * (80 + 92 + 84) + 240) / 3, abs=6)


@pytest.mark.parametrize(
    ("changes", "copies"), [({}, 8), ({"raw_fraction": 1}, 0), ({"rank": 10}, 0)]
)
def test_adaptive_training_needs_a_memory_that_stores_codes(plan, changes, copies):
    planned = plan(**changes)
    assert planned.adaptive_copies(planned.tasks[0]) == copies


def test_results_say_where_they_came_from(plan):
    results = Run(plan(classes=2, seed=5)).complete()
    environment = results["environment"]
    assert results["seed"] == 5
    assert environment["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert environment["hardware"]["threads"] == torch.get_num_threads()
    assert environment["hardware"]["cpu"]
    if (Path(__file__).parents[2] / ".git").exists():
        head = subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, text=True
        )
        assert environment["commit"].startswith(head[:12])
