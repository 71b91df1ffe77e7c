"""An LSTM controller trained by REINFORCE with a moving baseline (Zoph and Le, 2017)."""

import numpy as np
import torch
from torch import Tensor, nn

from compressnas.strategies.search import FAILED, Search, Steps
from compressnas.strategies.space import Space

UNITS = 35
LAYERS = 2
INITIAL_RANGE = 0.08
PUBLISHED_RATE = 0.0006
PUBLISHED_SAMPLES = 12_800
HIGHEST_RATE = 0.04
BASELINE_DECAY = 0.95
DRAWS_PER_PLAN = 48


class Controller(nn.Module):
    """A controller is an LSTM that samples a plan one choice at a time."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__()
        self._space = space
        self._random = torch.Generator().manual_seed(seed)
        self.lstm = nn.LSTM(UNITS, UNITS, LAYERS)
        self.tokens = nn.ModuleList(nn.Embedding(size, UNITS) for size in space.sizes)
        self.heads = nn.ModuleList(nn.Linear(UNITS, size) for size in space.sizes)
        self.start, self.anchor = (nn.Parameter(torch.empty(1, UNITS)) for _ in range(2))
        self.earlier, self.current, self.attention = (nn.Linear(UNITS, size, bias=False) for size in (UNITS, UNITS, 1))
        for weight in self.parameters():
            nn.init.uniform_(weight, -INITIAL_RANGE, INITIAL_RANGE, generator=self._random)

    def forward(self, count: int, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Sampled plans, or the given ones, with their log-probabilities."""
        x = self.start.expand(count, -1)
        state = None
        anchors = []
        picks = []
        total = torch.zeros(count)
        for choice, (token, head) in enumerate(zip(self.tokens, self.heads, strict=True)):
            if choice in self._space.anchors:
                hidden, state = self.lstm(x[None], state)
                anchors.append(hidden[0])
                x = self.anchor.expand(count, -1)
            if choice in self._space.links:  # A rejected link counts too, with log(1 - p).
                pair = self.earlier(anchors[self._space.links[choice]]) + self.current(anchors[-1])
                logits = nn.functional.pad(self.attention(pair.tanh()), (1, 0))
            else:
                hidden, state = self.lstm(x[None], state)
                logits = head(hidden[0])
            logs = logits.log_softmax(1)
            pick = torch.multinomial(logs.exp(), 1, generator=self._random)[:, 0] if given is None else given[:, choice]
            total = total + logs[torch.arange(count), pick]
            picks.append(pick)
            x = x + token(pick) if choice in self._space.links else token(pick)
        return torch.stack(picks, 1), total


def reinforce(search: Search) -> Steps:
    controller = Controller(search.space, search.options.seed)
    batch = search.options.batch
    baseline = None
    optimiser = torch.optim.Adam(controller.parameters())
    while True:
        with torch.no_grad():
            drawn = controller(DRAWS_PER_PLAN * batch)[0].numpy()
        plans = search.new(drawn[search.feasible.fits(drawn)], batch)
        if len(plans) < batch:
            plans = np.vstack([plans, search.draw(batch - len(plans))])
        if not len(plans):
            return
        scores = yield plans
        # A score's rank so far is its reward, since scores come on any scale. The cube is the paper's.
        seen = np.array([trial.score for trial in search.trials.values()])
        rewards = np.where(scores > FAILED, (scores[:, None] >= seen).mean(1) ** 3, 0)
        baseline = rewards.mean() if baseline is None else baseline
        samples = len(search.trials) + search.left
        optimiser.param_groups[0]["lr"] = float(
            np.clip(PUBLISHED_RATE * PUBLISHED_SAMPLES / samples, PUBLISHED_RATE, HIGHEST_RATE)
        )
        with torch.enable_grad():
            optimiser.zero_grad()
            _, log_probabilities = controller(len(plans), torch.from_numpy(plans))
            loss = (-torch.from_numpy(rewards - baseline) * log_probabilities).mean()
            loss.backward()
        optimiser.step()
        baseline = BASELINE_DECAY * baseline + (1 - BASELINE_DECAY) * rewards.mean()
