"""What the main functions of pretraining and the probe hand to their updates."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from short_runs import SMALL_VIT, flatten, pretrain, probe, results
from spies import Spy, all_differ, in_loop, outside_loop, shrink_pretraining, watch_batch_norm

ROWS = 100
TWO_UPDATES = "--max-frames 12 --batch-size 4 --epochs 2"


@pytest.fixture
def spy(monkeypatch):
    """The data's frame t is filled with t + 1, and its action is t % 6."""
    rows = np.arange(ROWS)
    frames = np.tile(rows[:, None, None] + 1, (1, 84, 84)).astype(np.uint8)
    toys.write_data(Path("data/Pong"), 0, observation=frames, action=(rows % 6).astype(np.int32))
    shrink_pretraining(monkeypatch)
    return Spy(monkeypatch)


def first_rows(stacks):
    """The row at which each uint8 stack [B, 3, 84, 84] of that data begins."""
    return (stacks[:, 0, 0, 0].long() - 1).tolist()


def assert_shuffled_epochs(epochs, samples, kept):
    """Each epoch takes `kept` different samples, in an order of its own."""
    for order in epochs:
        assert len(set(order)) == len(order) == kept
        assert set(order) <= set(samples)
    assert set(np.ravel(epochs)) == set(samples)  # the partial batch is not always the same
    assert all_differ(epochs)


@torch.no_grad()
def scramble(*networks):
    """Makes networks that began as copies differ from their originals."""
    for network in networks:
        for parameter in network.parameters():
            parameter.normal_(std=0.1)


def assert_alike(got, want):
    """Equal, up to what mixed precision could change."""
    assert (got - want).norm() < 0.05 * want.norm()


# --- Pretraining ---


def test_each_epoch_shuffles_the_samples_afresh(spy):
    def no_update(call):
        return {"total": torch.zeros(())}, torch.eye(4), torch.eye(4)

    updates = spy.watch(pretrain.Agent, "update", stub=no_update)
    flags = "--max-frames 30 --batch-size 4 --epochs 3"
    runs = [spy.train("pretrain", f"{flags} --seed {seed}", folder=f"run{seed}") for seed in (7, 8)]
    epochs = np.reshape([first_rows(call.stacks[0]) for call in updates], (2 * 3, -1))
    assert_shuffled_epochs(epochs.tolist(), samples=range(3, 25), kept=20)
    assert all_differ([run.initial for run in runs])


@pytest.mark.parametrize(("ssl", "frames"), [("tov-vicreg", 28), ("moco", 22)])
def test_the_rate_follows_its_schedule_over_the_whole_run(ssl, frames, spy):
    """Those frames make 20 samples, and so two epochs of five updates."""
    steps = spy.watch(pretrain.LARS, "step", note=lambda call: call.self.param_groups[0]["lr"])
    updates = spy.watch(pretrain.Agent, "update")
    flags = f"--max-frames {frames} --batch-size 4 --epochs 2 --learning-rate 32"
    spy.train("pretrain", f"--ssl {ssl} {flags}")

    assert [float(call.epoch) for call in updates] == pytest.approx(np.arange(10) / 5)
    peak = 32 * 4 / 256
    warm_up = [0, peak / 2]
    decay = [peak * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    assert [float(call.note) for call in steps] == pytest.approx(warm_up + decay, abs=1e-6)


def test_the_stack_gets_two_cropped_views_and_each_neighbour_an_uncropped_one(spy):
    updates = spy.watch(pretrain.Agent, "update")
    views = spy.watch(pretrain.View, "__call__")
    passes = spy.watch(pretrain.TOVVICReg, "forward")
    spy.train("pretrain", TWO_UPDATES)
    stack, previous, following = updates[0].stacks / 255
    sources = [stack, stack, previous, following]
    for view, source, encoded in zip(views[:4], sources, passes[0].views, strict=True):
        assert torch.allclose(view.x, source)
        assert torch.equal(view.result, encoded)
    assert [view.self.area for view in views[:4]] == [(0.08, 1.0), (0.08, 1.0), None, None]


def test_each_sample_draws_one_of_the_six_orders(spy):
    tasks = spy.watch(pretrain.TOVVICReg, "order_loss")
    spy.train("pretrain", f"--max-frames {ROWS} --batch-size 45 --epochs 2")
    draws = [call.shuffle_indexes for call in tasks]
    assert all_differ(draws)
    assert all(len(draw.unique()) > 1 for draw in draws)
    assert torch.cat(draws).bincount().tolist() == pytest.approx([30] * 6, abs=20)


def test_the_weights_reach_the_total_loss(spy):
    weights = {"invariance": 2, "variance": 3, "covariance": 5, "temporal": 7}
    flags = " ".join(f"--{name}-weight {weight}" for name, weight in weights.items())
    updates = spy.watch(pretrain.Agent, "update")
    spy.train("pretrain", f"{TWO_UPDATES} {flags}")
    losses, _, _ = updates[0].result
    total = sum(weight * losses[name] for name, weight in weights.items())
    torch.testing.assert_close(losses["total"], total)


def test_mocos_keys_come_from_the_momentum_networks(spy):
    def embeddings(call):
        moco = call.self
        queries = [moco.predictor(moco.projector(moco.backbone(view))) for view in call.views]
        keys = [moco.key_projector(moco.key_backbone(view)) for view in call.views]
        return torch.stack(queries), torch.stack(keys)

    def scramble_keys(run, agent):
        scramble(agent.method.key_backbone, agent.method.key_projector)

    passes = spy.watch(pretrain.MoCo, "forward", note=embeddings)
    losses = spy.watch(pretrain, "moco_loss")
    spy.train("pretrain", f"--ssl moco {TWO_UPDATES}", each_step=scramble_keys)
    queries, keys = passes[0].note
    assert_alike(losses[0].q, queries)
    assert_alike(losses[0].k, keys)


def scramble_teacher(run, agent):
    scramble(agent.method.backbone, agent.method.teacher_head)


def test_dinos_targets_come_from_the_teacher_on_the_wide_crops(spy):
    def logits(call):
        dino = call.self
        return torch.stack([dino.teacher_head(dino.backbone(view)) for view in call.views[:2]])

    passes = spy.watch(pretrain.DINO, "forward", note=logits)
    losses = spy.watch(pretrain, "dino_loss")
    spy.train("pretrain", f"--ssl dino {SMALL_VIT} {TWO_UPDATES}", each_step=scramble_teacher)
    assert_alike(losses[0].teacher, passes[0].note)
    assert len(losses[0].student) == 2 + 8


def test_dinos_whole_teacher_follows_the_student(spy):
    def teacher(dino):
        return torch.cat([flatten(dino.backbone), flatten(dino.teacher_head)])

    updates = spy.watch(pretrain.Agent, "update", note=lambda call: teacher(call.self.method))
    flags = f"--ssl dino {SMALL_VIT} --max-frames 6 --batch-size 4 --epochs 2"
    dino = spy.train("pretrain", flags, each_step=scramble_teacher).agent.method
    student = torch.cat([flatten(dino.student), flatten(dino.head)])
    momentum = 0.998  # the second of two updates is halfway from 0.996 to 1
    expected = momentum * updates[1].note + (1 - momentum) * student
    assert torch.allclose(teacher(dino), expected, atol=1e-6)


@pytest.mark.parametrize("ssl", ["tov-vicreg", "moco", "dino"])
def test_the_saved_encoder_is_the_backbone_after_training(ssl, spy):
    """That is the query encoder in MoCo, and the teacher in DINO."""
    updates = spy.watch(
        pretrain.Agent, "update", note=lambda call: flatten(call.self.method.backbone)
    )
    run = spy.train("pretrain", f"--ssl {ssl} {SMALL_VIT} {TWO_UPDATES} --learning-rate 1")
    backbone = run.agent.method.backbone
    saved = torch.load("run/encoder.pt", weights_only=True)["weights"]
    torch.testing.assert_close(saved, backbone.state_dict(), rtol=0, atol=0)
    assert not torch.equal(flatten(backbone), updates[0].note)


# --- The probe ---


def test_the_probe_shuffles_its_training_set_afresh_in_each_epoch(spy):
    updates = spy.skip_updates(probe)
    flags = "--train-size 22 --batch-size 4 --epochs 3"
    runs = [spy.train("probe", f"{flags} --seed {seed}", folder=f"run{seed}") for seed in (7, 8)]
    epochs = np.reshape([call.index.tolist() for call in updates], (2 * 3, -1))
    assert_shuffled_epochs(epochs.tolist(), samples=range(22), kept=20)
    assert all_differ([run.initial for run in runs])


def test_the_probe_pairs_the_pretrained_features_with_their_labels(spy):
    encoder, _ = probe.make_encoder("der", None)
    torch.save(encoder.state_dict(), "own.pt")
    updates = spy.watch(probe.Agent, "update")
    losses = spy.watch(probe.Agent, "loss")
    spy.train("probe", "--pretrained own.pt")
    assert len(losses) == 10
    for update, loss in zip(updates, losses, strict=True):
        rows = update.index[:, None] + torch.arange(3)
        pixels = (rows + 1)[..., None, None].expand(-1, -1, 84, 84) / 255
        assert torch.allclose(loss.inputs, encoder(pixels), atol=1e-5)
        assert torch.equal(loss.labels, rows[:, -1] % 6)


def test_the_probe_is_scored_on_later_observations_alone(spy):
    scores = spy.watch(probe, "weighted_f1")
    reads = spy.watch(probe.Dataset, "observe")
    spy.train("probe", "--train-size 40 --test-size 9 --no-freeze-encoder")

    def rows_read(calls):
        return first_rows((torch.cat([call.result for call in calls]) * 255).round())

    test_rows = list(range(44, 53))  # after a gap of a tenth of the training set
    assert set(rows_read(in_loop(reads))) == set(range(40))
    assert rows_read(outside_loop(reads)) == test_rows
    for call in scores:
        assert call.labels.tolist() == [(row + 2) % 6 for row in test_rows]
    assert results()["f1"] in [call.result for call in scores]


def test_the_probes_rate_reaches_its_optimiser(spy):
    spy.skip_updates(probe)
    agent = spy.train("probe", "--learning-rate 0.25").agent
    (group,) = agent.optimizer.param_groups
    assert (group["lr"], group["momentum"]) == (0.25, 0.9)


@pytest.mark.parametrize("frozen", [True, False])
def test_the_probe_uses_batch_statistics_only_to_update_an_unfrozen_encoder(frozen, spy):
    passes = watch_batch_norm(spy, probe)
    flags = "" if frozen else "--no-freeze-encoder"
    spy.train("probe", f"--encoder resnet {flags}")
    assert {call.note for call in outside_loop(passes)} == {False}
    assert {call.note for call in in_loop(passes)} == (set() if frozen else {True})
