"""The action distributions, against torch's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from curiobench.algos.distributions import Categorical, Gaussian, uniform_action
from curiobench.envs.contract import Spaces


def test_categorical_matches_torch(random_stream):
    logits = random_stream.normal(1, 4)
    repeated_logits, reference = logits.expand(2, 1000, 4), torch.distributions.Categorical(logits=logits)
    action = Categorical(repeated_logits).sample(((torch.arange(1000) + 0.5) / 1000).expand(2, -1)[..., None])
    assert_close(F.one_hot(action).float().mean(1), reference.probs[:, 0], rtol=0, atol=1.1e-3)
    expected = reference.log_prob(action), reference.entropy().expand(2, 1000)
    assert_close(Categorical(repeated_logits).log_prob_and_entropy(action), expected)
    assert torch.equal(Categorical(logits).mode(), logits.argmax(-1))


def test_gaussian_matches_torch(random_stream):
    mean, log_std, noise = random_stream.normal(5, 3), random_stream.normal(3), random_stream.uniform(5, 3)
    distribution = Gaussian(mean, log_std)
    reference = torch.distributions.Normal(mean, log_std.exp()[:, None])
    action = distribution.sample(noise)
    assert_close(reference.cdf(action), noise)
    expected = reference.log_prob(action).sum(-1), reference.entropy().sum(-1)
    assert_close(distribution.log_prob_and_entropy(action), expected)


@pytest.mark.parametrize("logit", [math.nan, math.inf, 0])
def test_sampled_actions_are_in_range(logit):
    noise = torch.tensor([[[2.0**-24], [1 - 2.0**-24]]])
    action = Categorical(torch.full((1, 2, 18), float(logit))).sample(noise)
    assert ((action >= 0) & (action < 18)).all()
    assert uniform_action(Spaces((1,), 18, False), noise).tolist() == [[0, 17]]
