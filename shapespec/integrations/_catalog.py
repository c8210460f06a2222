"""Facts about libraries that we need before they are imported, or where they can't be."""

# They need a GPU, or CUDA's compiler, to be installed or imported.
NEED_A_GPU = frozenset(
    {"apex", "bitsandbytes", "causal_conv1d", "cupy", "deepspeed", "flash_attn", "grouped_gemm"}
    | {"kernels", "liger_kernel", "mamba_ssm", "pynvml", "transformer_engine", "triton", "xformers"}
)
BUILT_ON_JAX = frozenset({"flax", "optax", "equinox", "haiku", "chex"})
# They run a job as several processes, on `torch.distributed`.
START_TORCH_RANKS = ("accelerate", "lightning", "nanotron")
# They import torch, which ranks can share although they can't share these.
IMPORT_TORCH = frozenset({"lightning", "pytorch_lightning"})
# Importing these reads no rank from the environment, so one import can serve every rank.
SHARED_BY_RANKS = frozenset(
    {"torchvision", "torchaudio", "transformers", "accelerate", "datasets", "scipy", "pandas"}
    | {"sklearn", "timm", "einops", "safetensors", "tqdm"}
)
# The classes of these packages hold a loader's position, which `trace_loader` puts back.
HOLD_LOADER_POSITIONS = (
    "accelerate.data_loader",
    "litdata.streaming",
    "datasets.iterable_dataset",
    "transformers.data",
    "transformers.trainer_pt_utils",
    "torchdata",
)
# Their types annotate arrays, so a file that imports them may hold contracts.
ANNOTATE_ARRAYS = ("jaxtyping",)
# Their modules are to JAX what `torch.nn`'s are to torch: part of the framework, not user code.
DEFINE_JAX_MODULES = ("flax",)
