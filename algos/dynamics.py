"""Models of how actions change features, which several bonuses learn. Tensors are `[seeds, ..., features]`."""

from torch import Tensor

from curiobench.algos.distributions import Categorical, action_vector
from curiobench.algos.networks import MLP, concatenate_features
from curiobench.algos.returns import seed_mean
from curiobench.algos.stack import Metrics, detached
from curiobench.envs.contract import Spaces
from curiobench.envs.streams import Stream


class InverseModel:
    """Predicts the action from consecutive features, which trains them to represent what the agent can affect."""

    def __init__(self, spaces: Spaces, random: Stream, size: int, width: int) -> None:
        self.spaces, self.network = spaces, MLP(random, (2 * size, width, spaces.actions))

    def loss(self, features: Tensor, action: Tensor, next_features: Tensor) -> tuple[Tensor, Metrics]:
        """Return the cross-entropy or, for continuous actions, the squared error, `[seeds]`, and metrics."""
        prediction = self.network(concatenate_features(features, next_features))
        if self.spaces.continuous:
            loss = seed_mean((prediction - action_vector(self.spaces, action)).square())
            return loss, detached(inverse_loss=loss)
        distribution = Categorical(prediction)
        loss = -seed_mean(distribution.log_prob_and_entropy(action)[0])
        accuracy = seed_mean((distribution.mode() == action).float())
        return loss, detached(inverse_loss=loss, inverse_accuracy=accuracy)


class ForwardModel:
    """Predicts the next features from the current ones and the action."""

    def __init__(self, spaces: Spaces, random: Stream, size: int, width: int) -> None:
        self.spaces, self.network = spaces, MLP(random, (size + spaces.actions, width, size))

    def __call__(self, features: Tensor, action: Tensor) -> Tensor:
        return self.network(concatenate_features(features, action_vector(self.spaces, action)))


def forward_error(predicted: Tensor, next_features: Tensor) -> Tensor:
    """Return half the squared distance between `predicted` and `next_features`, for each transition."""
    return 0.5 * (predicted - next_features).square().sum(-1)


def spread(features: Tensor) -> Metrics:
    """Return the standard deviation of `features` over the batch, as a metric. It is near 0 if they collapse."""
    features = features.detach().flatten(1, -2)
    return {"feature_spread": seed_mean((features - features.mean(1, keepdim=True)).square()).sqrt()}
