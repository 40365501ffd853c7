"""A `Score` from two models' logits, as torch tensors."""

import torch

from fewbits._engines.score import Score
from fewbits._engines.scoring import TokenFigures, score_of


class Scorer:
    """Takes the logits for every position of `tokens`, which is [samples, length], in order and a few at a time."""

    def __init__(self, tokens: torch.Tensor) -> None:
        self._shape = tokens.shape
        self._labels_left = tokens.roll(-1, 1).reshape(-1, 1)
        self._figures: list[torch.Tensor] = []

    def add(self, original_logits: torch.Tensor, quantized_logits: torch.Tensor) -> None:
        """Both are [positions, vocabulary]."""
        positions = len(original_logits)
        labels = self._labels_left[:positions].to(original_logits.device)
        self._labels_left = self._labels_left[positions:]
        original = original_logits.log_softmax(-1)
        quantized = quantized_logits.log_softmax(-1)

        original_top = original.argmax(-1, keepdim=True)
        same_top = quantized.gather(1, original_top)[:, 0] == quantized.amax(-1)
        original_likelihoods = original.gather(1, labels)[:, 0]
        likelihoods = quantized.gather(1, labels)[:, 0]
        # In place, since each of these is as wide as the vocabulary.
        log_ratios = quantized.sub_(original)
        kl = log_ratios.mul_(original.exp_()).sum(-1).neg_()
        self._figures.append(torch.stack([kl, same_top, original_likelihoods, likelihoods]).cpu())

    def score(self) -> Score:
        figures = torch.cat(self._figures, 1).detach().double().view(-1, *self._shape).numpy()
        kl, same_top, original_likelihoods, likelihoods = figures
        # A sample's last token has no label.
        return score_of(TokenFigures(kl, same_top, original_likelihoods[:, :-1], likelihoods[:, :-1]))
