"""How a model's makers want it to answer, as its generation_config.json says."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from bitmill.base.config import Config
from bitmill.text.sampling_params import MIN_TOP_P, NEUTRAL, NUMBERS, SamplingParams

_APPLIED = [*NEUTRAL, "do_sample", "penalty_last_n", "suppress_tokens", "stop_strings", "eos_token_id"]
# The length of an answer is the caller's to say. The rest are about speed, beams that we require to be one, or reports.
_HARMLESS = """
    max_length max_new_tokens max_time bos_token_id pad_token_id decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
    prefill_chunk_size continuous_batching_config use_mtp speculation_type is_assistant num_assistant_tokens
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit assistant_lookbehind
    target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size
    early_stopping length_penalty num_beam_groups diversity_penalty num_return_sequences renormalize_logits
    remove_invalid_values output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    transformers_version _from_model_config _commit_hash attn_implementation trust_remote_code chat_format
"""
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **{key: [] for key in ("bad_words_ids", "begin_suppress_tokens", "sequence_bias")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
KEYS = frozenset([*_APPLIED, *_HARMLESS.split(), *_NEUTRAL])


_TRANSFORMERS_DEFAULTS = {"temperature": 1, "top_k": 50}
# For `run` and the server, where neither the model nor the user names any. Greedy decoding lets small models loop.
DEFAULT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}


@dataclass(frozen=True)
class GenerationConfig:
    sampling: Mapping[str, Any] = field(default_factory=NEUTRAL.copy)  # The model's own values of `SamplingParams`.
    penalty_window: int | None = None  # How many of the last tokens the repetition penalty sees. None is all.
    suppressed: tuple[int, ...] = ()
    eos_ids: tuple[int, ...] = ()
    stops: tuple[str, ...] = ()
    # What `run` and the server sample with, if the model does not say whether to sample.
    default_sampling: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, config: Config) -> Self:
        stated = {name: _stated(config, name) for name in NEUTRAL if name in config}
        greedy = {} if config.get("do_sample", bool) else {"temperature": 0}
        defaults = {name: stated.get(name, value) for name, value in DEFAULT_SAMPLING.items()}
        window = config.count("penalty_last_n", -1, minimum=-1)
        own = cls(
            sampling=NEUTRAL | _TRANSFORMERS_DEFAULTS | stated | greedy,
            penalty_window=None if window < 0 else window,
            suppressed=tuple(config.several("suppress_tokens", int)),
            eos_ids=tuple(config.several("eos_token_id", int)),
            stops=tuple(filter(None, config.several("stop_strings", str))),
            default_sampling={} if "do_sample" in config else defaults,
        )
        config.allow(_HARMLESS)
        for key, value in _NEUTRAL.items():
            config.require(key, value)
        config.finish()
        return own

    def with_own_sampling(self, params: SamplingParams) -> SamplingParams:
        """Returns the params with the model's own value wherever the caller gave none."""
        return _filled(params, self.sampling)

    def as_asked(self, params: SamplingParams) -> Self:
        window = params.penalty_last_n
        return self if window is None else replace(self, penalty_window=None if window < 0 else window)

    def with_default_sampling(self, params: SamplingParams) -> SamplingParams:
        """Returns the params of `run` and the server, which sample unless the model or the user says otherwise."""
        return _filled(params, self.default_sampling) if params.temperature is None else params


def _stated(config: Config, name: str) -> float:
    value = config.get(name, (int, float))
    value = {("top_k", -1): 0, ("top_p", 0): MIN_TOP_P}.get((name, value), value)
    try:
        return NUMBERS[name].checked_number(name, value)
    except (ValueError, TypeError) as error:
        raise config.refuse(str(error)) from None


def _filled(params: SamplingParams, values: Mapping[str, Any]) -> SamplingParams:
    return replace(params, **{name: value for name, value in values.items() if getattr(params, name) is None})
