"""Just outside a near-tie, the fused samplers must decide as exact arithmetic does.

conformance/records/sample.py derives the margins.
"""

import math

import torch

from verikern.conformance.records.sample import SCORE_MARGIN, SHARE_MARGIN
from verikern.reference.sampling import noise
from verikern.reference.sampling.sample_row import SampleRow
from verikern.reference.sampling.sampling_params import SamplingParams

CPU = torch.device("cpu")
TEMPERATURE = 0.7


class KeyedRow(SampleRow):
    key = 0

    def __init__(self, key, vocab_size, **settings):
        super().__init__(SamplingParams(temperature=TEMPERATURE, **settings), vocab_size, seed=0)
        self.key = key


def test_a_score_ahead_by_the_margin_wins(fused):
    vocab_size, count = 4 * noise.BLOCK, 2 if fused.name == "triton" else 200
    # These give one block the shortest wait there is, where scores are largest and err most.
    extreme = [4 * block + noise.SHORTEST_WAIT for block in range(4)]
    logits, rows, winners = [], [], []
    for key in extreme + [noise.derive(0, number) for number in range(count)]:
        gumbel = noise.gumbel(key, vocab_size, CPU)
        lucky, unlucky = int(gumbel.argmax()), int(gumbel.argmin())
        for lead, winner in ((SCORE_MARGIN, lucky), (-SCORE_MARGIN, unlucky)):
            x = torch.full((vocab_size,), -math.inf)
            x[unlucky] = 0.3
            x[lucky] = x[unlucky] + (gumbel[unlucky] - gumbel[lucky] + lead) * TEMPERATURE
            # Storing it rounded the lead, perhaps to less than the margin.
            x[lucky] = x[lucky].nextafter(torch.tensor(lead * math.inf))
            logits.append(x)
            rows.append(KeyedRow(key, vocab_size))
            winners.append(winner)
    assert fused.run(torch.stack(logits), rows).token_ids.tolist() == winners


def test_top_p_is_exact_outside_its_margin(fused):
    vocab_size, spread, count = (1000, 0.5, 2) if fused.name == "triton" else (2**20, 1, 3)
    x = spread * torch.randn(vocab_size, generator=torch.Generator().manual_seed(0))
    scaled = x.double() / TEMPERATURE
    probabilities = scaled.softmax(0)
    for number in range(count):
        key = noise.derive(2, number)
        scores = scaled + noise.gumbel(key, vocab_size, CPU)
        winner = int(scores.argmax())
        ahead = x > x[winner]
        share = float(probabilities[ahead].sum())
        assert share > SHARE_MARGIN, "top-p always keeps this key's winner; choose another key"
        rows = [KeyedRow(key, vocab_size, top_p=share + sign * SHARE_MARGIN) for sign in (1, -1)]
        kept, dropped = fused.run(x.expand(2, -1), rows).token_ids.tolist()
        assert (kept, dropped) == (winner, int(scores.where(ahead, -math.inf).argmax()))
