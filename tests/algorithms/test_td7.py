"""TD7 against the equations of Fujimoto et al. (2023), each worked apart from the learner."""

import copy

import pytest
import torch

from rl_training.algorithms import Batch, TD7Learner, TD7Settings
from rl_training.algorithms.embeddings import avg_l1_norm
from rl_training.algorithms.td7 import Assessment


@pytest.fixture
def learner():
    settings = TD7Settings(hidden_sizes=[8, 8], embedding_size=4, policy_delay=1)
    learner = TD7Learner(settings, 3, 2)
    generator = torch.Generator().manual_seed(0)
    for flat in (learner.older_embedder.params, *(p.params for p in learner.trainables.values())):
        flat.add_(0.3 * torch.randn(flat.shape, generator=generator))  # so that no two are alike
    learner.updates = 1
    return learner


@pytest.fixture
def batch():
    obs, following, rest = torch.randn(3, 5, 3, generator=torch.Generator().manual_seed(1))
    rewards, discounts = torch.tensor([0.1, -3, 4, 0, 0.5]), torch.tensor([0.99, 0.99, 0, 0.99, 0])
    actions, noise = rest[:, :2].tanh(), 3 * rest[:, 1:]
    return Batch(obs, actions, rewards, following, None, discounts, torch.ones(5), noise, ())


def test_avg_l1_norm():
    torch.testing.assert_close(avg_l1_norm(torch.tensor([[1.0, -3]])), torch.tensor([[0.5, -1.5]]))


def test_on_logs_the_actor_has_the_papers_cloning_term(learner, batch):
    actor, fixed = copy.deepcopy(learner.actor.online), learner.embedder.target
    learner.begin_on_logs()
    learner.learn(batch)
    with torch.no_grad():
        a = actor(batch.obs, z := fixed.state(batch.obs))
        q = learner.critics.online(batch.obs, a, z, fixed.pair(z, a))
        expected = -q.mean() + 0.1 * q.abs().mean() * ((a - batch.actions) ** 2).mean()
    torch.testing.assert_close(learner.stats[3], expected)
    learner.begin_first_episode()
    assert learner.cloning == 0


@pytest.mark.parametrize("limits", [(-9, 9), (0.3, 0.4)])
def test_an_update_has_the_papers_losses_and_priorities(learner, batch, limits):
    learner.value_limits.copy_(torch.tensor(limits))
    live, critics, actor = (
        copy.deepcopy(part.online) for part in (learner.embedder, learner.critics, learner.actor)
    )
    fixed, oldest = learner.embedder.target, learner.older_embedder.network
    priorities = learner.learn(batch)
    with torch.no_grad():
        predicted = live.pair(live.state(batch.obs), batch.actions)
        embedding_loss = (
            (predicted - live.state(batch.next_obs))[batch.discounts > 0] ** 2
        ).sum() / 20
        z = oldest.state(batch.next_obs)
        noise = (0.2 * batch.noise).clamp(-0.5, 0.5)
        a = (learner.actor.target(batch.next_obs, z) + noise).clamp(-1, 1)
        lower = torch.minimum(*learner.critics.target(batch.next_obs, a, z, oldest.pair(z, a)))
        targets = batch.rewards + batch.discounts * lower.clamp(*limits)
        z = fixed.state(batch.obs)
        errors = (
            critics(batch.obs, batch.actions, z, fixed.pair(z, batch.actions)) - targets
        ).abs()
        critic_loss = torch.where(errors < 1, errors**2 / 2, errors - 0.5).sum(0).mean()
        a = actor(batch.obs, z)
        actor_loss = -learner.critics.online(batch.obs, a, z, fixed.pair(z, a)).mean()
    torch.testing.assert_close(
        learner.stats[[0, 2, 3]], torch.stack([critic_loss, embedding_loss, actor_loss])
    )
    torch.testing.assert_close(priorities, torch.maximum(*errors).clamp(min=1))
    torch.testing.assert_close(learner.targets_seen, torch.stack(targets.aminmax()))


def test_a_copy_moves_each_embedder_one_place_back(learner, batch):
    learner.learn(batch)
    live, fixed = learner.embedder.params.clone(), learner.embedder.target_params.clone()
    learner.sync_targets()
    assert torch.equal(learner.older_embedder.params, fixed)
    assert torch.equal(learner.embedder.target_params, live)
    assert torch.equal(learner.value_limits, learner.targets_seen)


def test_a_checkpoint_is_chosen_on_its_worst_episode():
    settings, assessment = TD7Settings(assessment_episodes=3, long_assessment_from=10), Assessment()
    story = [(100, 1), (90, 2), (110, 10), (105, 11), (98, 12), (120, 13), (101, 14), (130, 15)]
    verdicts = [assessment.verdict(score, updates, settings) for score, updates in story]
    assert " ".join(verdicts) == "better worse better undecided worse undecided undecided better"
    assert assessment.record == 101


def test_a_lucky_record_lapses():
    settings, assessment = TD7Settings(), Assessment()
    verdicts = [assessment.verdict(x, 1, settings) for x in [-900, -900, -1, *[-200] * 10]]
    assert verdicts[3:] == ["worse"] * 8 + ["better"] * 2
