"""A sentence-transformers model that is trained, saved and scored with Signed MaxSim."""

from types import MappingProxyType
from typing import Any

import torch
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.base.modules import Module
from sentence_transformers.multi_vector_encoder.model_card import MultiVectorEncoderModelCardData
from sentence_transformers.multi_vector_encoder.modules import BaseTokenPooling
from sentence_transformers.util.tensor import repad_flattened_features
from torch import Tensor
from transformers import TrainerCallback

from lateops.integrations.conventions import ALL_PAIRS, PAIRWISE, Layout, score
from lateops.integrations.signed_tokens import SignedTokens, split_signs, unmarked
from lateops.nn import SignHead

Features = dict[str, Any]


class PredictSigns(Module):
    """The module after the encoder, which gives each token a sign from its hidden state.

    Args:
        hidden: the width of the encoder's hidden states.
    """

    config_keys = ["hidden"]  # noqa: RUF012

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden, self.sign_head = hidden, SignHead(hidden)

    def forward(self, features: Features, **_: Any) -> Features:
        if "cu_seq_lens_q" in features:  # flash attention left the batch in one row
            features = repad_flattened_features(features)
        features["token_signs"] = self.sign_head(features["token_embeddings"])
        return features

    def on_model_ready(self, model: Any) -> None:
        if not isinstance(model, SignedMultiVectorEncoder):
            raise TypeError(
                f"This model's tokens carry signs, which {type(model).__name__} would ignore. Load "
                "it with lateops.integrations.sentence_transformers.SignedMultiVectorEncoder."
            )

    def save(self, output_path: str, *_: Any, safe_serialization: bool = True, **__: Any) -> None:
        self.save_config(output_path)
        self.save_torch_weights(output_path, safe_serialization=safe_serialization)

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", *_: Any, **options: Any) -> Any:
        hub_options = ("token", "cache_folder", "revision", "local_files_only")
        hub = {name: value for name, value in options.items() if name in hub_options}
        module = super().load(model_name_or_path, subfolder, **hub)
        return cls.load_torch_weights(model_name_or_path, subfolder, model=module, **hub)


class AttachSigns(Module):
    """The module after the projection, which puts each sign in front of its token.

    Args:
        dim: the width of the tokens without their signs.
    """

    config_keys = ["dim"]  # noqa: RUF012

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, features: Features, **_: Any) -> Features:
        tokens = torch.nn.functional.normalize(features["token_embeddings"], dim=-1)
        signs = features.pop("token_signs")[..., None].to(tokens.dtype)
        features["token_embeddings"] = torch.cat([signs, tokens], -1)
        return features

    def get_embedding_dimension(self) -> int:
        return 1 + self.dim

    def save(self, output_path: str, *_: Any, **__: Any) -> None:
        self.save_config(output_path)


class _ModelCard(MultiVectorEncoderModelCardData):
    def generate_usage_snippet(self) -> str:
        snippet = super().generate_usage_snippet().replace("MaxSim", "Signed MaxSim")
        snippet = snippet.replace("MultiVectorEncoder", "SignedMultiVectorEncoder")
        return snippet.replace("from sentence_", "from lateops.integrations.sentence_")


class SignedMultiVectorEncoder(MultiVectorEncoder):
    """A `MultiVectorEncoder` whose tokens carry signs, so that a query can rule things out.

    Its `similarity`, and the host's losses and evaluators, use Signed MaxSim of cosines. Each
    embedding is `SignedTokens` of shape `[length, 1 + D]`, with the sign in front. A saved model
    opens only with this class.

    Args:
        *args, **options: those of `MultiVectorEncoder`. The model may be a saved signed one, or any
            encoder or ColBERT checkpoint. That gets new signs near 1, and so ranks as it did.

    Example:
        >>> model = SignedMultiVectorEncoder("bert-base-uncased")  # doctest: +SKIP
        >>> q, d = model.encode_query(["owls"]), model.encode_document(["a", "b"])  # doctest: +SKIP
        >>> model.similarity(q, d).shape  # doctest: +SKIP
        torch.Size([1, 2])
    """

    model_card_data_class = _ModelCard
    # The host imports no other module from outside itself without trust_remote_code.
    _module_classes = MappingProxyType(
        {f"{__name__}.{module.__name__}": module for module in (PredictSigns, AttachSigns)}
    )

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not any(isinstance(module, PredictSigns) for module in self):
            self._add_signs()
        # At the folder's root, any other loader would take the encoder for a whole model.
        encoder: Any = self[0]
        encoder.save_in_root = False

    def _add_signs(self) -> None:
        poolings = (n for n, module in enumerate(self) if isinstance(module, BaseTokenPooling))
        end = next(poolings, len(self))
        sized: list[Any] = [
            module for module in list(self)[:end] if hasattr(module, "get_embedding_dimension")
        ]
        head = PredictSigns(sized[0].get_embedding_dimension()).to(self.device, self.dtype)
        self.insert(end, AttachSigns(sized[-1].get_embedding_dimension()))
        self.insert(1, head)
        if self.module_kwargs:  # which go by position
            self.module_kwargs = {
                str(int(n) + (int(n) >= 1) + (int(n) >= end)): names
                for n, names in self.module_kwargs.items()
            }

    def forward(self, input: Features, **options: Any) -> Features:
        """Runs the modules on `input`, a preprocessed batch, with the host's `options`.

        Returns:
            The host's features, whose `token_embeddings` are `[B, L, 1 + D]`.

        Example:
            >>> rows = model(model.preprocess(["owls"]))["token_embeddings"]  # doctest: +SKIP
        """
        features = super().forward(input, **options)
        features["token_embeddings"] = features["token_embeddings"].as_subclass(SignedTokens)
        return features

    def similarity(self, embeddings1: Any, embeddings2: Any, **options: Any) -> Tensor:
        """Signed MaxSim of every query against every document.

        Args:
            embeddings1: queries: a list of `[Lq, 1 + D]`, a padded `[Nq, Lq, 1 + D]`, or one query.
            embeddings2: documents, in the same forms.
            **options: the host's `a_mask`, `b_mask`, `length_normalize`, `device` and
                `chunk_elements`.

        Returns:
            Float32 scores `[Nq, Nd]`, on the documents' device.

        Example:
            >>> model.similarity(model.encode_query(["not cats"]), documents)  # doctest: +SKIP
        """
        return self._score(ALL_PAIRS, embeddings1, embeddings2, **options)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any, **options: Any) -> Tensor:
        """Signed MaxSim of query n against document n.

        Args:
            embeddings1, embeddings2, **options: as in `similarity`, with N items on each side.

        Returns:
            Float32 scores `[N]`.

        Example:
            >>> model.similarity_pairwise(queries, their_positives)  # doctest: +SKIP
        """
        return self._score(PAIRWISE, embeddings1, embeddings2, **options)

    def _score(
        self,
        layout: Layout,
        q: Any,
        d: Any,
        a_mask: Any = None,
        b_mask: Any = None,
        chunk_elements: int | None = None,
        length_normalize: bool | None = None,
        device: Any = None,
    ) -> Tensor:
        if length_normalize is None:
            length_normalize = self.similarity_fn_name == "meanmaxsim"
        sides = (unmarked(q), unmarked(d), a_mask, b_mask)
        return score(*sides, layout, mean=length_normalize, device=device, signed=True)

    def query_arguments(self, texts: Any, **options: Any) -> dict[str, Any]:
        """Encodes queries for `Corpus.search`, `Corpus.explain` or `lateops.signed_maxsim`.

        Args:
            texts: one query, or a list of them.
            **options: those of `encode_query`.

        Returns:
            The keywords `q`, tokens `[Lq, D]`, and `q_sign`, `[Lq]`; lists of them for a list.

        Example:
            >>> corpus.search(**model.query_arguments("not cats"), k=10)  # doctest: +SKIP
        """
        tokens, signs = split_signs(self.encode_query(texts, **options))
        return {"q": tokens, "q_sign": signs}

    def document_arguments(self, texts: Any, **options: Any) -> dict[str, Any]:
        """Encodes documents for `Corpus`, `Corpus.add` or `lateops.signed_maxsim`.

        Args:
            texts: a list of documents.
            **options: those of `encode_document`.

        Returns:
            The keywords `d`, a list of tokens `[Ld, D]`, and `d_sign`, a list of `[Ld]`.

        Example:
            >>> corpus = lateops.Corpus(**model.document_arguments(texts))  # doctest: +SKIP
        """
        tokens, signs = split_signs(self.encode_document(texts, **options))
        return {"d": tokens, "d_sign": signs}


class HeadFirst(TrainerCallback):
    """A trainer callback that trains only the signs during the first part of a run.

    An encoder that is trained from the first step learns to ignore a negated word. That word's
    sign then has no gradient, and never turns negative.

    Args:
        share: the share of the run's steps in which only the signs are trained.

    Example:
        >>> from lateops.integrations.sentence_transformers import HeadFirst
        >>> callbacks = [HeadFirst(0.25)]  # for MultiVectorEncoderTrainer
    """

    def __init__(self, share: float = 0.25) -> None:
        if not 0 <= share <= 1:
            raise ValueError(f"share must be from 0 to 1, got {share}")
        self.share = share

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Refuses a model without signs. The trainer gives args, state, control and its parts."""
        if not isinstance(model := parts["model"], SignedMultiVectorEncoder):
            raise TypeError(
                f"HeadFirst needs a SignedMultiVectorEncoder, got {type(model).__name__}"
            )

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Drops the other gradients. The trainer gives args, state, control and its parts."""
        # Unlike freezing, this leaves no trace if the run is interrupted.
        if state.global_step < self.share * state.max_steps:
            for name, parameter in parts["model"].named_parameters():
                if ".sign_head." not in name:
                    parameter.grad = None
