"""Random modules, from the parts that ordinary networks are made of. Each part maps pictures to pictures."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

SIDE, WORDS = 4, 11


class Part(nn.Module):
    """Its forward is `function(self, x)`, and `layers` are its attributes."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def as_tokens(x):
    return x.flatten(2).transpose(1, 2)


def as_pictures(tokens):
    return tokens.transpose(1, 2).reshape(len(tokens), -1, SIDE, SIDE)


def convolution(c, draw, p):
    size, groups = draw.choice([1, 3, 5]), draw.choice([1, 1, 2, c])
    options = {"dilation": draw.choice([1, 2]), "groups": groups, "bias": draw.random() < 0.5}
    return nn.Conv2d(c, c, size, padding="same", padding_mode=draw.choice(["zeros", "replicate"]), **options)


def down_and_up(c, draw, p):
    return nn.Sequential(nn.Conv2d(c, 5, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(5, c, 2, 2))


def other_convolutions(c, draw, p):
    def forward(self, x):
        x = self.line(x.reshape(len(x), c, -1)).view_as(x)
        return self.volume(x.unsqueeze(1)).squeeze(1)

    return Part(forward, line=nn.Conv1d(c, c, 3, padding=1), volume=nn.Conv3d(1, 1, 3, padding=1))


def tied_linear(c, draw, p):
    def forward(self, x):
        hidden = self.layer(self.layer(x.permute(2, 0, 3, 1)).tanh())
        return (hidden @ self.layer.weight).permute(1, 3, 0, 2)

    return Part(forward, layer=nn.Linear(c, c))


def norm(c, draw, p):
    choices = nn.GroupNorm(2, c), nn.InstanceNorm2d(c, affine=True), nn.LayerNorm([c, SIDE, SIDE])
    return draw.choice([*choices, nn.RMSNorm(SIDE, eps=1e-6), nn.LocalResponseNorm(3)])


def activation(c, draw, p):
    smooth = nn.GELU(), nn.SiLU(True), nn.Hardswish(True), nn.Softmax(1), nn.Mish(), nn.ELU()
    return draw.choice([*smooth, nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.1), nn.PReLU(c)])


def resampling(c, draw, p):
    pool = draw.choice([nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3), nn.LPPool2d(2, 2)])
    return nn.Sequential(pool, nn.Upsample(SIDE, mode=draw.choice(["nearest", "bilinear", "bicubic"])))


def excitation(c, draw, p):
    return Part(
        lambda self, x: x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid(), gate=nn.Conv2d(c, c, 1)
    )


def attention_with_the_sequence_first(c, draw, p):
    def forward(self, x):
        return as_pictures(self.layer(as_tokens(x).transpose(0, 1)).transpose(0, 1))

    return Part(forward, layer=nn.TransformerEncoderLayer(c, 2, 12, p))


def attention_in_windows(c, draw, p):
    def forward(self, x):
        n = x.shape[0]
        windows = x.view(n, c, 2, 2, 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, 4, c)
        q, k, v = self.qkv(windows).view(n * 4, 4, 3, 2, -1).permute(2, 0, 3, 1, 4).flatten(1, 2)
        scores = torch.bmm(q, k.mT) + self.table[self.places]
        mixed = functional.dropout(scores.softmax(-1), p, self.training) @ v
        return mixed.view(n, 2, 2, 2, 2, 2, -1).permute(0, 3, 6, 1, 4, 2, 5).reshape(x.shape)

    places = torch.arange(4)[:, None] - torch.arange(4)
    return Part(forward, qkv=nn.Linear(c, 3 * c), table=nn.Parameter(torch.randn(7)), places=places)


def class_token(c, draw, p):
    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), as_tokens(x)], 1).unsqueeze(1)
        mixed = functional.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=p * self.training)
        return as_pictures(mixed[:, 0, 1:] + mixed[:, 0, :1])

    return Part(forward, token=nn.Parameter(torch.randn(1, 1, c)))


def recurrent(c, draw, p):
    def forward(self, x):
        start = x.new_zeros(2, len(x), c)
        return as_pictures(self.layer(as_tokens(x), (start, start) if is_lstm else start)[0])

    is_lstm = draw.random() < 0.5
    return Part(forward, layer=(nn.LSTM if is_lstm else nn.GRU)(c, c, 2, batch_first=True, dropout=p))


def cell_in_a_loop(c, draw, p):
    def forward(self, x):
        state, states = torch.zeros(x.size(0), c, dtype=x.dtype, device=x.device), torch.zeros_like(x[..., 0])
        for line in range(SIDE):
            state = self.cell(self.layer(x[:, :, line].mean(-1)), state)
            states[:, :, line] = state
        return x + states[..., None]

    return Part(forward, cell=nn.GRUCell(c, c), layer=nn.Linear(c, c))


def dropout(c, draw, p):
    return draw.choice([nn.Dropout(p), nn.Dropout2d(p), nn.AlphaDropout(p)])


def stochastic_depth(c, draw, p):
    def forward(self, x):
        if not (self.training and p):
            return x + self.body(x)
        if torch.rand(()) < p:  # for the whole batch
            return x
        kept = (
            torch.rand(len(x), 1, 1, 1) > p if by_rand else x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(1 - p)
        )
        return x + self.body(x) * kept

    by_rand = draw.random() < 0.5
    return Part(forward, body=convolution(c, draw, p))


def chosen_position(c, draw, p):
    def forward(self, x):
        tokens = as_tokens(x)
        return x + tokens[torch.arange(len(x)), tokens[..., 0].argmax(1)][..., None, None]

    return Part(forward)


class ScaledTanh(torch.autograd.Function):
    """Its backward pass sums over the examples that it is given."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return (x * scale).tanh()

    @staticmethod
    def backward(ctx, dy):
        x, scale = ctx.saved_tensors
        inner = dy * (1 - (x * scale).tanh() ** 2)
        return inner * scale, (inner * x).sum((0, 2, 3), keepdim=True)


def own_function(c, draw, p):
    return Part(lambda self, x: ScaledTanh.apply(x, self.scale), scale=nn.Parameter(torch.rand(1, c, 1, 1)))


def derived_weight(c, draw, p):
    parametrize = draw.choice(
        [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm]
    )
    return parametrize(nn.Conv2d(c, c, 3, padding=1))


def checkpointed(c, draw, p):
    body = nn.Sequential(draw.choice(PARTS[:-2])(c, draw, p), nn.BatchNorm2d(c), nn.Dropout(p))
    is_reentrant = draw.random() < 0.5
    return Part(
        lambda self, x: checkpoint(self.body, x.clone(), use_reentrant=is_reentrant and x.requires_grad),
        body=body,
    )


def batch_norm(c, draw):
    """With the examples first, folded behind the positions, or last.

    The first gets a copy, since torch's own gradient is wrong for one example with some permuted strides.
    """
    layout = [torch.contiguous_format, torch.channels_last][c % 4 == 0]
    forwards = [
        lambda self, x: self.norm(x.flatten(2)).view_as(x),
        lambda self, x: (
            self.norm(x.permute(2, 3, 0, 1).reshape(-1, c)).view(SIDE, SIDE, -1, c).permute(2, 3, 0, 1)
        ),
        lambda self, x: self.norm(x.flatten(2).transpose(0, 2)).transpose(0, 2).reshape(x.shape),
    ]
    plain = Part(lambda self, x: self.norm(x.clone(memory_format=layout)), norm=nn.BatchNorm2d(c))
    return draw.choice([plain, *(Part(forward, norm=nn.BatchNorm1d(c)) for forward in forwards)])


PARTS = [convolution, down_and_up, other_convolutions, tied_linear, norm, activation, resampling, excitation]
PARTS += [attention_with_the_sequence_first, attention_in_windows, class_token, recurrent, cell_in_a_loop]
PARTS += [dropout, stochastic_depth, chosen_position, own_function, derived_weight, checkpointed]


class Network(nn.Module):
    def __init__(self, seed, dropout):
        super().__init__()
        draw = random.Random(seed)
        c = draw.choice([6, 8, 16])
        self.stem, self.words = nn.Conv2d(3, c, 3, padding=1), nn.Embedding(WORDS, c)
        # Consecutive seeds go through all the parts. Every fourth module has no batch norm between them.
        kinds = [PARTS[(3 * seed + place) % len(PARTS)] for place in range(3)] + [draw.choice(PARTS)]
        draw.shuffle(kinds)
        self.body = nn.Sequential()
        for kind in kinds:
            self.body.append(kind(c, draw, dropout))
            if seed % 4 != 3:
                self.body.append(batch_norm(c, draw))
        self.head = nn.Linear(c * SIDE * SIDE, 3)

    def forward(self, pictures, words):
        x = self.stem(pictures) + self.words(words).sum(1)[..., None, None]
        return self.head(self.body(x).flatten(1))


def network(seed, dropout, dtype):
    torch.manual_seed(seed)
    return Network(seed, dropout).to(dtype)


def examples(seed):
    """Return data and a batch size. The last batch has from one to seven examples."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch_size = draw.choice([8, 11, 16, 21])
    count = batch_size + 1 + seed % 7
    pictures = torch.randn(count, 3, SIDE, SIDE, generator=generator, dtype=torch.float64)
    words, labels = torch.randint(WORDS, (count, 2), generator=generator), torch.arange(count) % 3
    return torch.utils.data.StackDataset(torch.utils.data.TensorDataset(pictures, words), labels), batch_size
