"""What a model says about how its sequences are generated."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """A model declares this as `Traits.generation`. Decoding obeys it wherever a call does not say otherwise.

    >>> Generation(end_ids=(2, 7), repetition_penalty=1.2).end_ids
    (2, 7)

    Attributes:
        start_id: Stands in for an empty prompt, in a model with no `ShiftRight`.
        end_ids: Any of these ends a sequence. With none, nothing does.
        repetition_penalty: For a token that is already in the sequence, it divides a positive logit and
            multiplies a negative one (Keskar et al. 2019).
        no_repeat_ngram_size: No run of this many tokens comes twice.
        suppress_tokens, begin_suppress_tokens: These are never drawn, or never drawn first.
        min_new_tokens, max_new_tokens: The bounds on the number of new tokens.
        min_length, max_length: The same with the prompt counted, where those above are None.
        do_sample: If false, decoding is greedy unless the call gives `temperature`, `top_k` or `top_p`.
        temperature, top_k, top_p: The defaults of sampling.
        num_beams, length_penalty: The defaults of beam search.
        refusals: Why the model cannot be decoded in one of the ways "greedy", "sampling" and "beams".
    """

    start_id: int | None = None
    end_ids: tuple[int, ...] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    min_new_tokens: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    max_length: int | None = None
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    num_beams: int | None = None
    length_penalty: float = 1.0
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)


WAYS_TO_DECODE = ("greedy", "sampling", "beams")
