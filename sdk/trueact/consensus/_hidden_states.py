"""What a local transformers model computes while it reads an answer."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


def from_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs {module}, from the extra trueact[probe].") from error


@dataclass(frozen=True, eq=False)
class HiddenStates:
    """One answer: `layers[n]` is the mean over its tokens at layer n, 0 being the embeddings."""

    model: str
    layers: NDArray[np.floating[Any]] = field(repr=False)
    logprobs: Sequence[float] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", np.asarray(self.layers, dtype=np.float32))
        if not self.model:
            raise ValueError("The model has no name to tell it from others. Give it a `name`.")
        if self.layers.ndim != 2 or not self.layers.size:
            raise ValueError(f"Hidden states need one row a layer, not shape {self.layers.shape}.")
        if not np.isfinite(self.layers).all():
            raise ValueError("Hidden states hold NaN or infinity. Did float16 overflow?")

    @classmethod
    def read(
        cls,
        model: Any,
        tokenizer: Any,
        prompt: str | Sequence[Mapping[str, Any]],
        answer: str,
        *,
        name: str | None = None,
    ) -> Self:
        """One forward pass of a causal model over a prompt, or chat messages, and the answer."""
        torch = from_extra("torch")
        if model.training:
            raise ValueError("Call model.eval() first: dropout would make the states random.")
        is_chat = bool(tokenizer.chat_template) or not isinstance(prompt, str)
        if is_chat:
            chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        # Apart, so that no token spans the two.
        asked = tokenizer.encode(prompt, add_special_tokens=not is_chat)
        answered = tokenizer.encode(answer, add_special_tokens=False)
        if not asked or not answered:
            raise ValueError("The prompt and the answer each need at least one token.")
        length = len(asked) + len(answered)
        if length > (limit := getattr(model.config, "max_position_embeddings", length)):
            raise ValueError(f"Prompt and answer have {length} tokens; the model reads {limit}.")
        with torch.inference_mode():
            tokens = torch.tensor([asked + answered], device=model.device)
            output = model(tokens, output_hidden_states=True, use_cache=False)
            layers = [
                layer[0, len(asked) :].float().mean(0).cpu() for layer in output.hidden_states
            ]
            predicted = output.logits[0, len(asked) - 1 : -1].float().log_softmax(-1)
            logprobs = predicted.gather(1, tokens[0, len(asked) :, None].to(predicted.device))
        return cls(name or model.name_or_path, torch.stack(layers).numpy(), logprobs[:, 0].tolist())
