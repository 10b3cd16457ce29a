"""Runs a `transformers` model's attention in the service, which holds its KV cache. Needs the `huggingface` extra.

model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="tilewire")
with RemoteCache(tilewire.Client(url)) as cache:
    model.generate(**inputs, cache=cache)
"""

import uuid
from contextlib import AbstractContextManager, ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin, get_layer_types_and_kwargs
from transformers.masking_utils import eager_mask, sdpa_mask

from tilewire.client import Client
from tilewire.errors import NotFound


def _reject_local_access(owner: object, name: str) -> NoReturn:
    raise AttributeError(
        f"cache: `{name}` needs keys and values that a RemoteCache keeps in the service; load the model with "
        'attn_implementation="tilewire" (if you did, it uses them outside attention, so it needs a local cache)'
    )


class RemoteCache(Cache, AbstractContextManager["RemoteCache"]):
    """Pass it to the model as `cache`. It creates one KV cache in the service for each layer and sequence.

    `close`, or the end of a `with` block, deletes those caches. With `ttl_s` they also expire that many seconds after
    their last append, in case this process dies. `copy.deepcopy` forks them, so that continuations can share a prompt.
    """

    def __init__(self, client: Client, ttl_s: float | None = None) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client: got {type(client).__name__}; give a tilewire.Client")
        super().__init__(layers=[])
        self.client, self.ttl_s = client, ttl_s

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        position = self.get_seq_length(layer_idx)
        max_length = max((layer.cumulative_length for layer in self.layers), default=0)
        if position == max_length:  # This is the first layer of a forward pass.
            model = _check_forward_pass(position)
            if not position:
                self.reset()
                self.layers: list[Any] = _create_layers(model.config)
        elif layer_idx >= len(self.layers):
            raise TypeError(
                f"cache: the model uses cache layer {layer_idx}, but its configuration has {len(self.layers)} layers; "
                "use a local cache"
            )
        elif position + key_states.shape[2] != max_length:
            self._roll_back(position)
            raise ValueError(
                "cache: an interrupted forward pass left the layers at different lengths; all are now rolled back to "
                f"{position} tokens, so continue from there"
            )
        self.layers[layer_idx].update(key_states, value_states)
        # The append and the attention are one request, so send nothing yet. One placeholder is both keys and values.
        return (_KVPlaceholder(self, self.layers[layer_idx], key_states, value_states, position),) * 2

    def _roll_back(self, length: int) -> None:
        for layer in self.layers:
            # The next append's `position` drops the tokens in the service.
            layer.cumulative_length = min(layer.cumulative_length, length)

    def batch_select_indices(self, indices: Any) -> None:
        old_names = {name for layer in self.layers for name in layer.names}
        self._select_sequences(indices.cpu() if isinstance(indices, Tensor) else indices, can_reuse=True)
        self._delete_caches(*old_names.difference(*(layer.names for layer in self.layers)))

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int | Tensor) -> None:
        if self.layers:
            self.batch_select_indices(torch.arange(len(self.layers[0].names)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        forked = copy(self)
        forked._select_sequences(slice(None), can_reuse=False)
        return forked

    def _select_sequences(self, indices: Any, can_reuse: bool) -> None:
        """Replace the layers by copies that hold the sequences at `indices`. If a fork fails, nothing changes.

        With `can_reuse`, the first row to select a sequence takes over its caches. Every other row gets forks.
        """
        layers = [copy(layer) for layer in self.layers]
        with ExitStack() as on_failure:
            for layer in layers:
                rows = torch.arange(len(layer.names))[indices, ...].tolist() if layer.cumulative_length else []
                sources, layer.names = [layer.names[row] for row in rows], []
                for source in sources:
                    layer.names.append(name := source if can_reuse and source not in layer.names else _generate_name())
                    if name != source:
                        on_failure.callback(self._delete_caches, name)
                        self.client.fork_cache(name, source, self.ttl_s)
            on_failure.pop_all()
        self.layers = layers

    def _delete_caches(self, *names: str) -> None:
        for name in names:
            with suppress(NotFound):  # It has expired, or its first append failed.
                self.client.delete_cache(name)

    def reset(self) -> None:
        self._roll_back(0)  # If a deletion fails, the cache is still empty, and the next reset deletes the rest.
        self._delete_caches(*(name for layer in self.layers for name in layer.names))
        self.layers = []

    close = reset

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reject_extra_state(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "cache: the model has layers with convolution or recurrent state, but RemoteCache stores only attention "
            "keys and values; use a local cache"
        )

    has_previous_state = get_conv_state = update_conv_state = get_recurrent_state = _reject_extra_state


class _RemoteLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    is_initialized, is_croppable, supports_early_init = False, True, False
    __getattr__ = _reject_local_access  # The base class's local `keys` and `values` are never initialized.

    def __init__(self, window: int | None) -> None:
        # `window` is the size of this layer's sliding window in the model's local cache.
        self.cumulative_length, self.window = 0, window
        self.names: list[str] = []  # The name of each sequence's cache in the service.
        self.autograd_link: Tensor | None = None  # An empty tensor that depends on the cached keys and values.

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.names, device = [_generate_name() for _ in key_states], key_states.device.type
        # Under autocast, q, k and v can have different dtypes. Local attention casts them to the autocast dtype.
        self.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else key_states.dtype

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self.names:
            self.lazy_initialization(key_states, value_states)
        self.cumulative_length += key_states.shape[2]

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop: got {tokens_to_remove}; give a negative number, to remove that many tokens")
        self.cumulative_length = max(self.cumulative_length + int(tokens_to_remove), 0)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.cumulative_length + query_length, 0

    def get_max_length(self) -> int:
        return -1


@dataclass(frozen=True)
class _KVPlaceholder:
    """Represents a layer's keys and values: `position` tokens in the service, then the new ones in `k` and `v`."""

    cache: RemoteCache
    layer: _RemoteLayer
    k: Tensor
    v: Tensor
    position: int

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _reject_local_access(cls, function.__name__)

    __getattr__ = _reject_local_access


class _RejectBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        return output.detach(), output.new_empty(0)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError('backward: the service computes no gradients; use attn_implementation="sdpa" to train')


def _compute_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: object,
    value: object,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if not isinstance(key, _KVPlaceholder) or value is not key:
        raise TypeError(
            f"cache: {type(module).__name__} got keys that are not in a RemoteCache; pass cache=RemoteCache(client). "
            "If you did, this forward pass does not use it, as with guidance_scale, use_cache=False or a draft model"
            if is_causal or getattr(module, "is_decoder", False)
            else f"attn_implementation: {type(module).__name__} is the attention of an encoder or cross-attention, but "
            '"tilewire" supports only the self-attention of decoder-only models'
        )
    layer, mask, sinks = key.layer, attention_mask, options.get("s_aux")
    try:
        if dropout or (module.training and query.requires_grad):
            raise ValueError("training: the service computes no gradients and no dropout; call model.eval()")
        if names := [name for name in ("position_bias", "indices", "block_indices") if options.get(name) is not None]:
            raise ValueError(f"{names[0]}: {type(module).__name__} needs it, but RemoteCache does not support it")
        if key.position and not is_causal and not any(call["self"].can_generate() for call in _list_model_calls()):
            raise ValueError(
                f"cache: an encoder would attend to the {key.position} tokens of earlier calls; call cache.reset()"
            )
        if layer.window and key.position >= layer.window:
            # Hide the keys that a local cache would have evicted. Moshi, for one, has no window in its own mask.
            indices = torch.arange(layer.cumulative_length, device=query.device)
            mask = (indices <= indices[-query.shape[2] :, None]) | (not is_causal) if mask is None else mask
            mask = mask.masked_fill(
                indices <= key.position - layer.window, -torch.inf if mask.is_floating_point() else 0
            )
        output = key.cache.client.attention(
            *(tensor.to(layer.dtype) for tensor in (query, key.k, key.v)),
            cache=layer.names,
            position=key.position,
            ttl_s=key.cache.ttl_s,
            mask=mask,
            causal=is_causal and mask is None,  # A mask already includes the causal order.
            scale=scaling,
            softcap=options.get("softcap"),
            sinks=sinks,
        )
    except BaseException:
        key.cache._roll_back(key.position)
        raise
    # The service's output has no autograd graph, so a backward pass would silently omit these tensors' gradients.
    output, layer.autograd_link = _RejectBackward.apply(
        output, query, key.k, key.v, attention_mask, sinks, layer.autograd_link
    )
    return output.transpose(1, 2).contiguous().to(query.dtype), None


def _create_mask(**arguments: Any) -> Any:
    # `sdpa_mask` returns None for a plain causal mask. Only models that support fused attention take that as causal.
    is_fused = all(call["self"]._supports_sdpa or call["self"]._supports_flash_attn for call in _list_model_calls()[:1])
    return (sdpa_mask if is_fused else eager_mask)(**arguments)


def _create_layers(config: Any) -> list[_RemoteLayer]:
    layer_types, layer_arguments = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    if unsupported := set(layer_types) - {"full_attention", "sliding_attention", "chunked_attention", "dummy"}:
        raise TypeError(f"cache: the model has {sorted(unsupported)} layers, whose state needs a local cache")
    return [_RemoteLayer(arguments.get("sliding_window")) for arguments in layer_arguments]


def _list_model_calls() -> list[dict[str, Any]]:
    """Return the arguments and local variables of each running method of a `PreTrainedModel`, innermost first.

    `transformers` passes the model to neither the cache nor the attention function, and many models do not pass on
    arguments such as `use_cache`. The call stack is the only source that works for all of them.
    """
    scopes = (frame.f_locals for frame, _ in walk_stack(None))
    return [{**scope.get("kwargs", {}), **scope} for scope in scopes if isinstance(scope.get("self"), PreTrainedModel)]


def _check_forward_pass(cached_length: int) -> Any:
    """Return the running model. Raise `ValueError` if a RemoteCache cannot give its local result for this call."""
    if not (calls := _list_model_calls()):
        raise ValueError(
            "cache: RemoteCache.update was called outside a model's forward pass; run the model to fill it"
        )
    for call in calls:
        if call.get("encoder_hidden_states", call.get("cross_attention_states")) is not None:
            raise ValueError("cache: this call has cross-attention, but RemoteCache supports only decoder-only models")
        if call.get("output_attentions"):
            raise ValueError('output_attentions: the service returns no weights; use attn_implementation="eager"')
        # With use_cache=False, `generate` sends the whole sequence at every step, and a local model separates packed
        # sequences. Given a cache too, `transformers` would duplicate cached tokens and ignore the packing.
        if call.get("use_cache") is False and (
            cached_length or (call.get("position_ids") is not None and (call["position_ids"].diff() != 1).any())
        ):
            raise ValueError(
                f"use_cache: False needs an empty RemoteCache (it has {cached_length} tokens) and consecutive "
                "position_ids; pass use_cache=True to a decoder, or call cache.reset() before each call of an encoder"
            )
    return calls[0]["self"]


def _generate_name() -> str:
    return f"transformers-{uuid.uuid4().hex}"


AttentionInterface.register("tilewire", _compute_attention)
AttentionMaskInterface.register("tilewire", _create_mask)
