"""Faults in annotated code. `<<faulty|fixed>>` holds the two twins; `a("...")` is an annotation.

Each entry is the source, and words that the finding must have.
"""

NUMPY = {
    "labels_not_shifted": (
        """
        def split(block: a("int32[B, T+1]")) -> tuple[a("int32[B, T]"), a("int32[B, T]")]:
            return block[:, :-1], <<block|block[:, 1:]>>  # FAULT
        """,
        "return[1]",
    ),
    "squeeze_drops_a_batch_of_one": (
        """
        def scores(logits: a("float32[B, 1]")) -> a("float32[B]"):
            return logits.squeeze(<<|1>>)  # FAULT
        """,
        "fails at B=1",
    ),
    "mean_promotes_to_float64": (
        """
        def rate(hits: a("int32[B, T]")) -> a("float32[B]"):
            return hits.mean(axis=1<<|, dtype=np.float32>>)  # FAULT
        """,
        "float64",
    ),
    "forgotten_keepdims": (
        """
        def centre(x: a("float32[B, D]")) -> a("float32[B, D]"):
            mean = x.mean(axis=1<<|, keepdims=True>>)
            return x - mean  # FAULT
        """,
        "broadcast",
    ),
    "misspelt_key": (
        """
        class Batch(TypedDict):
            ids: a("int64[B, T]")
            mask: a("bool[B, T]")
        def collate(ids: a("int64[B, T]")) -> Batch:
            return {"ids": ids, "<<masks|mask>>": ids > 0}  # FAULT
        """,
        "there is a 'masks'",
    ),
    "transposed_argument_of_an_undecorated_callee": (
        """
        def pool(x: a("float32[B, T]"), lengths: a("int64[B]")) -> a("float32[B]"):
            return x.sum(axis=1)
        def encode(x: a("float32[B, T]"), lengths: a("int64[B]")) -> a("float32[_]"):
            pooled = pool(<<x.T|x>>, lengths)  # FAULT
            return pooled
        """,
        "the arguments of pool()",
    ),
    "table_too_short_at_the_bound": (
        """
        POSITIONS = np.zeros((<<511|512>>, 8), "float32")
        def add_positions(x: a("float32[T<=512, 8]")) -> a("float32[T, 8]"):
            return x + POSITIONS[: x.shape[0]]  # FAULT
        """,
        "fails at T=512",
    ),
    "silent_truncation_of_long_input": (
        """
        def clip(ids: a("int32[B, T]")) -> a("int32[B, <<T|min(T, 512)>>]"):
            return ids[:, :512]  # FAULT
        """,
        "fails at T=513",
    ),
    "ids_wrap_in_uint16": (
        """
        def pack(ids: a("int64[N] in 0..99999")) -> a("int[N] in 0..99999"):
            return ids.astype(np.<<uint16|uint32>>)  # FAULT
        """,
        "wrap",
    ),
    "shifted_ids_leave_their_range": (
        """
        def reserve_padding(ids: a("int32[T] in 0..99")) -> a("int32[T] in 0..<<99|100>>"):
            return ids + 1  # FAULT
        """,
        "100..100, outside 0..99",
    ),
    "collating_one_sample": (
        """
        def collate(rows: list[a("int32[1, T]")]) -> a("int32[B, T]"):
            return np.<<squeeze(np.stack(rows)[..., None])|concatenate(rows)>>  # FAULT
        """,
        "rank",
    ),
    "wrong_yield": (
        """
        def windows(ids: a("int32[B, T+1]")) -> Iterator[a("int32[B, T]")]:
            yield ids[:, :-1]
            yield ids[:, <<2|1>>:]  # FAULT
        """,
        "yield[1]",
    ),
    "optional_mask_is_used_anyway": (
        """
        def total(x: a("float32[B, T]"), mask: a("bool[B, T]") | None) -> a("float32[B]"):
            weights = mask.astype("float32")<<| if mask is not None else 1>>  # FAULT
            return (x * weights).sum(axis=1)
        """,
        "with mask as None",
    ),
    "fixed_axis_under_a_variadic": (
        """
        def norm(x: a("float32[*batch, D]")) -> a("float32[*batch]"):
            return (x * x).sum(axis=<<1|-1>>)  # FAULT
        """,
        "*batch",
    ),
    "shard_drops_the_remainder": (
        """
        def shard(x: a("int32[B, T]<<| where T%cp==0>>"), cp: int) -> a("int32[B, T/cp]"):
            return x[:, : x.shape[1] // cp]  # FAULT
        """,
        "not divisible",
    ),
    "early_return_in_a_dataclass_method": (
        """
        @dataclass
        class Batch:
            ids: a("int64[B, T]")
            def lengths(self, short: bool) -> a("int64[B]"):
                if short:
                    return (self.ids > 0).sum(axis=<<0|1>>)  # FAULT
                return self.ids.sum(axis=1)
        """,
        "short=True",
    ),
    "async_function": (
        """
        async def fetch(x: a("float32[B, D]")) -> a("float32[D, B]"):
            return <<x|x.T>>  # FAULT
        """,
        "the result of fetch()",
    ),
}

JAX = {
    "matmul_the_wrong_way_round": (
        """
        def dense(x: a("float32[B, I]"), w: a("float32[O, I]")) -> a("float32[B, O]"):
            y = x @ <<w|w.T>>  # FAULT
            return y
        """,
        "contracting",
    ),
    "loss_is_not_a_scalar": (
        """
        @jax.jit
        def loss(p: a("float32[B, C]"), y: a("float32[B, C]")) -> a("float32[]"):
            return jnp.mean((p - y) ** 2<<, axis=-1|>>)  # FAULT
        """,
        "rank",
    ),
    "bfloat16_is_promoted": (
        """
        def scale(x: a("bfloat16[B, D]")) -> a("bfloat16[B, D]"):
            return x * jnp.ones(x.shape[-1]<<|, x.dtype>>)  # FAULT
        """,
        "float32",
    ),
    "vmap_over_the_wrong_axis": (
        """
        def dot(u: a("float32[D]"), v: a("float32[D]")) -> a("float32[]"):
            return u.sum() * v.sum()
        def dots(x: a("float32[B, D]"), v: a("float32[D]")) -> a("float32[_]"):
            return jax.vmap(dot, in_axes=(<<1|0>>, None))(x, v)  # FAULT
        """,
        "the arguments of dot()",
    ),
    "heads_do_not_divide": (
        """
        def heads(x: a("float32[B, <<D|D%4==0>>]")) -> a("float32[B, 4, D//4]"):
            return x.reshape(x.shape[0], 4, x.shape[1] // 4)  # FAULT
        """,
        "reshape",
    ),
    "jaxtyping_result": (
        """
        from jaxtyping import Float
        def attend(q: Float[Array, "b t d"], k: Float[Array, "b s d"]) -> Float[Array, "b t s"]:
            return jnp.einsum("btd,bsd-><<bst|bts>>", q, k)  # FAULT
        """,
        "t=5",
    ),
    "squeeze_in_jit": (
        """
        @jax.jit
        def last(x: a("float32[B, T, D]")) -> a("float32[B, D]"):
            return jnp.squeeze(x[:, -1:]<<|, 1>>)  # FAULT
        """,
        "fails at B=1",
    ),
    "flax_module": (
        """
        import flax.linen
        class Head(flax.linen.Module):
            classes: int = 10
            @flax.linen.compact
            def __call__(self, x: a("float32[B, T, D]")) -> a("float32[B, self.classes]"):
                return flax.linen.Dense(self.classes)(x.mean(<<0|1>>))  # FAULT
        """,
        "axis 0",
    ),
}

TORCH = {
    "linear_of_the_wrong_width": (
        """
        class Mlp(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(8, 32), nn.Linear(<<16|32>>, 8)
            def forward(self, x: a("float32[B, 8]")) -> a("float32[B, 8]"):
                hidden = self.up(x)
                return self.down(hidden)  # FAULT
        """,
        "cannot be multiplied",
    ),
    "int32_targets": (
        """
        def loss(logits: a("float32[B, V]"), labels: a("int32[B]")) -> a("float32[]"):
            return F.cross_entropy(logits, labels<<|.long()>>)  # FAULT
        """,
        "int32",
    ),
    "view_after_transpose": (
        """
        def merge(x: a("float32[B, H, T, D]")) -> a("float32[B, T, H*D]"):
            y = x.transpose(1, 2).<<view|reshape>>(x.size(0), x.size(2), -1)  # FAULT
            return y
        """,
        "view",
    ),
    "mask_left_on_the_cpu": (
        """
        def causal(x: a("float32[T, T] on cuda")) -> a("float32[T, T] on cuda"):
            mask = torch.ones(x.shape<<|, device=x.device>>).tril()
            return x * mask  # FAULT
        """,
        "device",
    ),
    "squeeze_drops_a_batch_of_one": (
        """
        def predict(x: a("float32[B, D]"), w: a("float32[D, 1]")) -> a("float32[B]"):
            return (x @ w).squeeze(<<|-1>>)  # FAULT
        """,
        "fails at B=1",
    ),
    "batch_norm_of_one_sample": (
        """
        @checked(given={"norm": lambda: nn.BatchNorm1d(4)})
        def normed(x: a("float32[<<B|B>=2>>, 4]"), norm: nn.Module) -> a("float32[B, 4]"):
            return norm(x)  # FAULT
        """,
        "fails at B=1",
    ),
    "channels_last": (
        """
        class Stem(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.width, self.conv = width, nn.Conv2d(3, width, 3, padding=1)
            def forward(self, x: a("float32[B, H, W, 3]")) -> a("float32[B, self.width, H, W]"):
                return self.conv(x<<|.permute(0, 3, 1, 2)>>)  # FAULT
        """,
        "channels",
    ),
    "pad_id_beyond_the_embedding": (
        """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed = nn.Embedding(<<50257|50258>>, 8)
            def forward(self, ids: a("int64[B, T] in 0..50257")) -> a("float32[B, T, 8]"):
                return self.embed(ids)  # FAULT
        """,
        "greatest values",
    ),
    "half_times_float": (
        """
        def project(x: a("float16|float32[B, D]"), w: a("float32[D, D]")) -> a("float[B, D]"):
            return x @ w<<|.to(x.dtype)>>  # FAULT
        """,
        "dtype",
    ),
    "named_tuple_result": (
        """
        class Output(NamedTuple):
            logits: a("float32[B, V]")
            best: a("int64[B]")
        def decode(logits: a("float32[B, V]")) -> Output:
            return Output(logits, logits.argmax(<<0|1>>))  # FAULT
        """,
        "return.best",
    ),
    "submodule_is_called_with_the_wrong_mask": (
        """
        class Attention(nn.Module):
            def forward(self, x: a("float32[B, T]"), mask: a("bool[B, T]")) -> a("float32[B, T]"):
                return x * mask
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.attention = Attention()
            def forward(self, x: a("float32[B, T]")) -> a("float32[B, T]"):
                return self.attention(x, (x > 0)<<.float()|>>)  # FAULT
        """,
        "the arguments of Attention.forward()",
    ),
}

FAULTS = {"numpy": NUMPY, "jax": JAX, "torch": TORCH}
