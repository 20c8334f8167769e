"""Each operation that compiles gives what torch gives, on batches that it was not traced with."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from rollout import Act
from rollout.torch import Policy
from tests.torch.support import Net, Pair, batch_of, normal_batch


def each(*functions):
    return lambda x: tuple(function(x) for function in functions)


def named(names, prepare=lambda x: x, library=torch):
    return lambda x: {name: getattr(library, name)(prepare(x)) for name in names.split()}


def written(x):
    out = torch.zeros(len(x), 6)
    early = out[:, 1:5]
    out[:, 0] = x[:, 1]
    out[:, 2:4] += x[:, :2]
    early.mul_(2).t()[1].neg_()
    out[x[:, 0] > 0, 5] = 7
    out[torch.arange(len(x)), x.argmax(1)] += 1
    x[x < 0] = -math.inf
    x.unsqueeze_(1).clamp_(max=1)
    torch.add(out, 1, out=out)
    return out, early, x


def whole(x):
    return (x * 5).long()


def square(x):
    return x[:, :, None] * x[:, None] + torch.eye(4)


FUNCTIONS = {
    "unary": named(
        "abs neg exp sign erf erfc relu sin cos tan atan sinh cosh tanh asinh floor ceil round "
        "trunc frac sigmoid expm1 exp2 square isnan isinf isfinite selu celu logical_not"
    ),
    "positive": named(
        "log log2 log10 log1p sqrt rsqrt reciprocal lgamma digamma", lambda x: x.abs() * 9
    ),
    "bounded": named("asin acos atanh", lambda x: x.tanh() * 0.9),
    "activations": named(
        "relu6 elu gelu silu mish softplus softsign leaky_relu logsigmoid hardtanh hardswish "
        "hardsigmoid glu normalize tanhshrink",
        lambda x: x * 9,
        F,
    ),
    "extremes": each(
        lambda x: (x * 40).sigmoid().log().clamp(min=-80),
        lambda x: (x * 1e-6).log1p() * 1e6,
        lambda x: ((1 - (x * 9).tanh() ** 2 + 1e-6).log(), F.softplus(x * 200)),
        lambda x: (x.log().nan_to_num(), (x / 0).nan_to_num(posinf=3)),
    ),
    "arithmetic": each(
        lambda x: (1 - x, 2 / x, 2**x, x**3, x % 0.7, x // 0.3, x.fmod(-0.7), x.add(x, alpha=2)),
        lambda x: (whole(x) // 3, whole(x) % -3, whole(x) / 2, whole(x) * 0.5, whole(x) & 6),
        lambda x: (x.lerp(x * 2, 0.3), x.atan2(x.flip(1)), x.logaddexp(-x), x.xlogy(x.abs())),
        lambda x: (x.max(-x), x.clamp(-x.abs() / 2, x * x), F.gelu(x, approximate="tanh")),
        lambda x: (whole(x).abs().byte() * 100, x.double() * 0.1, (x > 0) * x, (x > 0) + (x > 1)),
        lambda x: (whole(x) > 0.5, x != 0, (x > 0) ^ (x <= 1), ~(x >= 0), x.isclose(x.round())),
        lambda x: (torch.where(x > 0, 1, 0.5), torch.where(x > 0, x > 1, x < -1)),
    ),
    "reductions": each(
        lambda x: (x.sum(), x.mean(0), x.prod(1), x.logsumexp(1), x.cumsum(1), (x > 0).sum(1)),
        lambda x: (*x.max(1), *x.min(0, True), x.max(), x.amin((0, 1)), x.argmax(), x.argmin(1)),
        lambda x: (
            x.std(1),
            x.var(),
            x.var(1, False),
            x.std(1, keepdim=True),
            *torch.var_mean(x, 1),
        ),
        lambda x: (x.norm(dim=1), x.norm(1), x.norm(math.inf, 1), (x > 0).all(1), (x > 1).any()),
        lambda x: (*x.topk(2), *x.sort(1, True), x.argsort(), whole(x).argmax(1)),
    ),
    "shapes": each(
        lambda x: (x.T, x.flatten(), x.view(-1, 2, 2).permute(2, 0, 1), x[:, ::2], x[-1], x[1:]),
        lambda x: (*x.chunk(3, 1), *x.split([1, 3], 1), *x.unbind(1), x.repeat(2, 1, 2)),
        lambda x: (torch.cat([x, whole(x)], 1), torch.stack([x, -x], -1), x.roll(1, 1)),
        lambda x: (x.repeat_interleave(2, 1), x[:, None].expand(-1, 3, -1), x.data, x.diff()),
        lambda x: (F.pad(x, (1, 2), value=3), F.pad(x[None], (2, 1), "reflect"), x.diag_embed()),
        lambda x: (square(x).tril(-1), square(x).triu(), square(x).diagonal(1, 1, 2)),
    ),
    "indexing": each(
        lambda x: (x[:, [3, 0]], x[torch.arange(len(x)), x.argmax(1)], x[:, -1]),
        lambda x: (square(x)[:, [0, 1], [2, 3]], square(x)[[0], :, [1, -1]]),
        lambda x: (F.one_hot(x.argmax(1), 4), x.gather(1, x.argsort()[:, :2])),
        lambda x: (x.scatter(1, x.argsort()[:, :1], 1.0), x.scatter_add(1, whole(x) % 4, x)),
        lambda x: (x.index_select(1, torch.tensor([1])), x[:, torch.tensor([1, 0, 1, 1]).bool()]),
    ),
    "new": each(
        lambda x: (torch.ones_like(x), x.new_full((len(x),), 2), torch.arange(1, len(x) * 2, 0.5)),
        lambda x: (torch.linspace(0, 1, 4) * x, torch.eye(len(x)), torch.FloatTensor([1, 2])),
        lambda x: (torch.from_numpy(np.arange(len(x))), x / len(x), x.sum(0) / x.shape[0]),
        lambda x: (torch.Tensor(x), torch.as_tensor(x, dtype=torch.float64), np.ones(len(x))),
    ),
    "products": each(
        lambda x: (x @ x.T, x @ x[0], torch.einsum("bi,bij->bj", x, square(x))),
        lambda x: (torch.addmm(x[0], x, square(x)[0], alpha=2), F.cosine_similarity(x, x + 1)),
        lambda x: F.scaled_dot_product_attention(*[square(x)] * 3, is_causal=True),
        lambda x: torch.linalg.cholesky(square(x)),
    ),
    "in place": written,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions(function):
    Pair(Net(lambda _, x: function(x.clone()))).check_sizes(sizes=(3, 1, 3))


def trained(layer, shape):
    """With statistics and scales that are not the initial ones."""
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.3)
    layer(torch.randn(5, *shape) * 2 + 1)
    return layer


LAYERS = {
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 2, padding="same", groups=2, bias=False),
        nn.GroupNorm(2, 4),
        nn.ConvTranspose2d(4, 3, 2, 2),
        nn.MaxPool2d(3, 2, 1),
        nn.PReLU(3),
        nn.Upsample(scale_factor=2),
        nn.AvgPool2d(2),
        nn.InstanceNorm2d(3),
        nn.AdaptiveAvgPool2d(2),
        nn.AdaptiveMaxPool2d(1),
        nn.Dropout2d(),
        nn.Flatten(),
    ),
    "channels last": lambda: nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last),
    "mlp": lambda: nn.Sequential(
        nn.Flatten(2),
        nn.Conv1d(2, 2, 3),
        nn.utils.parametrizations.weight_norm(nn.Linear(62, 8)),
        nn.LayerNorm(8),
        nn.Dropout(),
        nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8, bias=False)),
        nn.RMSNorm(8),
        nn.Flatten(),
        nn.BatchNorm1d(16),
    ),
    "transformer": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    ),
    "embedding": lambda: Net(lambda net, x: net.table((x > 0).sum(1)), table=nn.Embedding(3, 2)),
    "lstm": lambda: Net(lambda net, x: net.rnn(x[:, 0, :2]), rnn=nn.LSTM(8, 3, 2, True, True)),
    "gru": lambda: Net(
        lambda net, x: net.rnn(x[:, 0].transpose(0, 1)[:3]), rnn=nn.GRU(8, 3, bidirectional=True)
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_layers(make):
    torch.manual_seed(0)
    Pair(trained(make(), (2, 8, 8))).check_sizes((2, 8, 8), (3, 1, 3))


def masked(x):
    return x.masked_fill(x < x.mean(1, True), -math.inf)


# These draw the same noise as torch does, so one seed gives the same actions.
SAME_DRAWS = {
    "categorical": lambda x: D.Categorical(logits=x),
    "masked": lambda x: D.Categorical(logits=masked(x)),
    "all masked": lambda x: D.Categorical(logits=x.masked_fill(x < 1, -1e8)),
    "probabilities": lambda x: D.Categorical(masked(x).softmax(-1)),
    "one-hot": lambda x: D.OneHotCategorical(logits=x.view(-1, 2, 2)),
    "normal": lambda x: D.Independent(D.Normal(x, x.exp()), 1),
    "squashed": lambda x: D.TransformedDistribution(D.Normal(x / 4, 0.3), D.TanhTransform()),
    "multivariate": lambda x: D.MultivariateNormal(x, square(x)),
    "triangular": lambda x: D.MultivariateNormal(x, scale_tril=torch.diag(x[0].exp())),
    "bernoulli": lambda x: D.Bernoulli(logits=x),
    "uniform": lambda x: D.Uniform(x, x + 1),
    "gumbel": lambda x: D.Gumbel(x, 1),
    "laplace": lambda x: D.Laplace(x, 1),
}


@pytest.mark.parametrize("make", SAME_DRAWS.values(), ids=SAME_DRAWS)
def test_distributions_sample_as_torch_does(make):
    def act(_, x):
        distribution = make(x)
        action = distribution.sample()
        extras = {"log_prob": distribution.log_prob(action)}
        if type(distribution) is not D.TransformedDistribution:
            extras["entropy"] = distribution.entropy()
        return Act(action, extras)

    Pair(Net(act)).check_sizes(sizes=(3, 1, 3))


def test_random_functions_draw_as_torch_does():
    draw = each(
        lambda x: (torch.rand(len(x)), torch.randn_like(x), torch.randint(2, 9, (len(x),))),
        lambda x: (torch.normal(x, 2), torch.multinomial(x.exp(), 2), torch.randint_like(x, 5)),
        lambda x: (F.gumbel_softmax(x, hard=True), torch.empty_like(x).uniform_(-1, 1)),
    )
    Pair(Net(lambda _, x: draw(x))).check_sizes()


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda x: D.Beta(x * 0.3, x * 2).sample(), stats.beta(0.3, 2)),
        (lambda x: D.Beta(x * 5, x * 1.5).rsample(), stats.beta(5, 1.5)),
        (lambda x: D.Gamma(x, 2).sample(), stats.gamma(1, scale=0.5)),
        (lambda x: D.StudentT(x * 3).sample(), stats.t(3)),
        (lambda x: D.Cauchy(x, 2).sample(), stats.cauchy(1, 2)),
        (lambda x: F.dropout(x, 0.25) * 0.75, stats.bernoulli(0.75)),
        (lambda x: torch.multinomial(x.new_tensor([1, 3]), len(x), True), stats.bernoulli(0.75)),
    ],
)
def test_other_draws_have_the_right_distribution(draw, expected):
    torch.manual_seed(0)
    found = Policy(Net(lambda _, x: draw(x)), compile=True)(batch_of(np.ones(20_000, np.float32)))
    points = expected.ppf(np.linspace(0.05, 0.95, 19))
    np.testing.assert_allclose((found[:, None] <= points).mean(0), expected.cdf(points), atol=0.012)


def test_beta_has_torchs_densities():
    def act(_, x):
        beta = D.Beta(F.softplus(x) + 1, x.exp())
        return beta.log_prob(x.sigmoid()), beta.entropy()

    Pair(Net(act)).check_sizes()


def test_a_masked_action_is_never_drawn():
    policy = Policy(Net(lambda _, x: D.Categorical(logits=masked(x)).sample()), compile=True)
    batch = normal_batch(20_000)
    chosen = np.take_along_axis(batch.obs, policy(batch)[:, None], 1)[:, 0]
    assert (chosen >= batch.obs.mean(1) - 1e-6).all()
