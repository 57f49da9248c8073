"""Each script learns a toy task through its real main, with networks shrunk to make it quick."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from short_runs import SCRIPTS, bbf, curve, flatten, pretrain, results, sac, spr, train
from spies import Spy, shrink_pretraining
from torch import nn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("toy_world")]
GAMMA = 0.8
SMALL_SAC = "--action-repeat 1 --batch-size 32 --filters 8 --hidden-width 64 --eval-every 10000"


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)


def final_mean(values):
    return np.mean([float(value) for value in values[-20:]])


# --- Atari ---


class CoarseEncoder(nn.Module):
    """In place of SPR's encoder, with its shapes."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(spr.STACK, 64, kernel_size=3, stride=3)

    def forward(self, obs):
        return spr.min_max(self.conv(F.avg_pool2d(obs, 4)).relu())


def correlation(predicted, observed):
    """Of two batches [B, D], over the samples: 0 for a prediction that ignores its input."""
    predicted = predicted - predicted.mean(dim=0)
    observed = observed - observed.mean(dim=0)
    return F.cosine_similarity(predicted.flatten(), observed.flatten(), dim=0)


@pytest.mark.parametrize(
    ("ssl", "weight", "hidden"),
    [
        ("byol", 5, 256),
        ("barlow", 0.02, 32),
        ("vicreg", 0.05, 32),
        ("infonce", 1, 32),
        ("sigreg", 5, 32),
    ],
)
def test_spr_learns_to_play_and_to_predict(ssl, weight, hidden, spy, monkeypatch):
    monkeypatch.setattr(toys, "SideGame", toys.DodgingGame)
    monkeypatch.setattr(spr, "Encoder", CoarseEncoder)
    monkeypatch.setattr(spr, "HIDDEN", hidden)
    objectives = spy.watch(spr, f"{ssl}_loss")
    updates = spy.watch(spr.Agent, "update")
    steps = "--total-timesteps 300 --learning-starts 100 --buffer-size 300 --eval-episodes 5"
    learning = "--gamma 0 --n-step 1 --jumps 1 --batch-size 16 --learning-rate 5e-4"
    agent = train("spr", f"--ssl {ssl} --ssl-weight {weight} {steps} {learning}").agent

    assert np.mean(results()["returns"]) >= 18  # of 20; random play gets 0
    if ssl == "byol":
        pairs = [(call.prediction[-1], call.target[-1]) for call in objectives]
    else:
        pairs = [(call.z_a[-1], call.z_b[-1]) for call in objectives]
    assert final_mean([correlation(*pair) for pair in pairs]) > 0.3
    losses = [call.result["losses/ssl"] for call in updates]
    # SIGReg starts low, as all embeddings are near 0. Untrained, it rises fivefold as they spread.
    assert final_mean(losses) < float(losses[0]) * (2 if ssl == "sigreg" else 1)
    assert agent.transition.bn.bias.any()  # it starts at 0, and only the SSL loss reaches it


@pytest.mark.parametrize("ssl", ["infonce", "sigreg"])
def test_bbf_learns_to_predict(ssl, spy, monkeypatch):
    monkeypatch.setattr(toys, "SideGame", toys.DodgingGame)
    objectives = spy.watch(bbf, f"{ssl}_loss")
    steps = "--total-timesteps 160 --learning-starts 60 --reset-interval 999 --replay-ratio 2"
    learning = "--gamma 0 --n-step 1 --jumps 1 --batch-size 16 --tau 0.2 --learning-rate 1e-3"
    train("bbf", f"--agent sr-spr --hidden 32 --ssl {ssl} --ssl-weight 5 {steps} {learning}")
    assert final_mean([correlation(call.z_a[-1], call.z_b[-1]) for call in objectives]) > 0.3


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("rainbow", "--target-network-frequency 20 --learning-rate 1e-3"),
        ("spr", "--ssl none --jumps 0 --learning-rate 5e-4"),
    ],
    ids=["rainbow", "spr"],
)
def test_a_reward_beyond_n_steps_is_learnt_by_bootstrapping(name, flags, monkeypatch):
    script = SCRIPTS[name]
    monkeypatch.setattr(toys, "SideGame", toys.DelayedGame)
    monkeypatch.setattr(script, "HIDDEN", 64)
    steps = "--total-timesteps 450 --learning-starts 100 --buffer-size 450 --eval-episodes 50"
    agent = train(name, f"{flags} {steps} --gamma {GAMMA} --n-step 1 --batch-size 16").agent

    assert np.mean(results()["returns"]) >= 0.9  # of 1; blind play gets 0
    # There are so few choices that luck could get them right, but not their value.
    starts = np.stack([script.Game(toys.DelayedGame(), seed).obs for seed in range(10)])
    with torch.no_grad():
        log_p = agent.eval().online(torch.as_tensor(starts) / 255)
    values = (log_p.exp() * agent.atoms).sum(dim=2).amax(dim=1)
    assert float((values - GAMMA).abs().max()) < GAMMA / 2


# --- SAC ---


def test_sac_learns_to_play_and_to_predict(spy):
    updates = spy.watch(sac.Agent, "update")
    steps = "--total-timesteps 700 --learning-starts 300 --buffer-size 1000 --eval-episodes 5"
    train("sac", f"{SMALL_SAC} {steps} --gamma 0 --learning-rate 1e-3")
    assert np.mean(results()["returns"]) >= 16  # of 20; blind play gets 0
    losses = [call.result["losses/prediction"] for call in updates]
    assert final_mean(losses) < 0.5 * float(losses[0])


@pytest.mark.parametrize(("ssl", "bound"), [("infonce", 2), ("sigreg", 0.1)])
def test_sac_learns_with_the_other_families(ssl, bound, spy):
    """With its gradient cut off, the loss at k = 0 ends near 2.8, or 0.14."""
    objectives = spy.watch(sac, f"{ssl}_loss")
    steps = "--total-timesteps 700 --learning-starts 300 --buffer-size 1000 --eval-episodes 5"
    flags = f"--ssl {ssl} --ssl-batch-size 16 --jumps 1 --gamma 0 --learning-rate 1e-3"
    train("sac", f"{SMALL_SAC} {steps} {flags}")
    assert np.mean(results()["returns"]) >= 16  # of 20; blind play gets 0
    assert final_mean([call.result[0] for call in objectives]) < bound


def test_sac_learns_a_late_reward_by_bootstrapping(monkeypatch):
    monkeypatch.setattr(toys, "ColourTask", toys.DelayedColourTask)
    steps = "--total-timesteps 1300 --learning-starts 600 --buffer-size 2000 --eval-episodes 5"
    flags = f"--ssl none {SMALL_SAC} {steps} --gamma {GAMMA} --learning-rate 2e-3"
    agent = train("sac", flags).agent

    assert np.mean(results()["returns"]) >= 12  # of 19; blind play gets 0
    # The best action earns 2 more than the worst, a step later.
    task = sac.Task(agent.args, stream=1)
    obs = torch.as_tensor(task.obs)[None, :, 1:17, 1:17] / 255
    best = -1.0 if task.env.green else 1.0
    with torch.no_grad():
        latents = agent.encoder(obs).expand(2, -1)
        values = sac.twin_q(agent.q1, agent.q2, latents, torch.tensor([[best], [-best]]))
    gap = (values[0] - values[1]).mean()
    assert abs(float(gap) - 2 * GAMMA) < 0.5


# --- Pretraining and the probe ---


@pytest.fixture
def pretrain_on_scenes(spy, monkeypatch):
    """Trains, and returns each update's losses, representations and embeddings."""
    toys.write_data(Path("scenes/Pong"), 0, **toys.scenes(300))
    shrink_pretraining(monkeypatch)
    updates = spy.watch(pretrain.Agent, "update")

    def run(flags):
        train("pretrain", f"--data scenes --max-frames 300 {flags}")
        return zip(*(call.result for call in updates), strict=True)

    return run


def assert_spread_out(representations):
    """The samples of a batch end no closer together than they began."""
    spreads = [y.std(dim=0).mean() for y in representations]
    assert final_mean(spreads) > np.mean(spreads[:3])
    logged = [spread for _, spread in curve("diagnostics/representation_std")]
    assert logged[-1] > 0.3 * logged[0]
    latest = torch.cat(representations[-20:])  # one batch is too small to show a rank
    assert pretrain.srank(latest - latest.mean(dim=0)) >= 10


def assert_logged_loss_falls():
    logged = [loss for _, loss in curve("losses/total")]
    assert logged[-1] < logged[0]


@pytest.mark.parametrize("ssl", ["tov-vicreg", "vicreg"])
def test_vicreg_makes_views_agree_without_collapsing(ssl, pretrain_on_scenes):
    """The covariance weight is low because so small a batch cannot decorrelate the features."""
    flags = f"--ssl {ssl} --batch-size 16 --epochs 7 --learning-rate 10 --covariance-weight 1"
    losses, representations, embeddings = pretrain_on_scenes(flags)
    invariance = final_mean([each["invariance"] for each in losses])
    unrelated = final_mean([2 * z.var(dim=0).mean() for z in embeddings])
    assert invariance / unrelated < 0.4  # an untrained network, which sees brightness, gets 0.7
    assert_logged_loss_falls()
    assert_spread_out(representations)


def test_moco_tells_samples_apart(pretrain_on_scenes):
    flags = "--ssl moco --batch-size 16 --epochs 6 --learning-rate 50"
    losses, representations, _ = pretrain_on_scenes(flags)
    guessing = 4 * math.log(16)
    assert final_mean([each["total"] for each in losses]) < guessing - 1
    assert_logged_loss_falls()
    assert_spread_out(representations)


def test_dino_leaves_its_plateau(pretrain_on_scenes, monkeypatch):
    """Its loss first rises to that of a uniform guess, for as long as the teacher lags."""
    resized_crop = pretrain.resized_crop

    def small_crop(x, corners, sides, size, cubic):
        return resized_crop(x, corners, sides, size // 3, cubic)

    monkeypatch.setattr(pretrain, "resized_crop", small_crop)
    learning = "--batch-size 8 --epochs 8 --learning-rate 0.02"
    flags = f"--ssl dino --encoder vit --patch-size 12 {learning}"
    losses, representations, _ = pretrain_on_scenes(flags)
    guessing = math.log(1024)
    assert final_mean([each["total"] for each in losses]) < guessing - 1
    assert_spread_out(representations)


@pytest.mark.parametrize(
    "flags", ["--learning-rate 0.1", "--learning-rate 0.02 --no-freeze-encoder"]
)
def test_probe(flags):
    run = train("probe", f"--train-size 200 --test-size 50 --batch-size 20 --epochs 20 {flags}")
    assert results()["f1"] > 0.95
    assert results()["f1_majority"] < 0.5
    assert results()["f1_random"] < 0.4
    size = len(flatten(run.agent.encoder))
    assert torch.equal(flatten(run.agent.encoder), run.initial[:size]) == ("no-freeze" not in flags)
