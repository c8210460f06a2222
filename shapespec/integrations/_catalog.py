"""Facts about libraries that we need before they are imported, or where they can't be."""

# They need a GPU, or CUDA's compiler, to be installed or imported.
NEED_A_GPU = frozenset(
    {"apex", "bitsandbytes", "causal_conv1d", "cupy", "deepspeed", "flash_attn", "grouped_gemm"}
    | {"kernels", "liger_kernel", "mamba_ssm", "pynvml", "transformer_engine", "triton", "xformers"}
    | {"flash_attn_interface"}
)
# How other libraries' messages name them, in lower case.
ALSO_CALLED = {"flashattention2": "flash_attn", "flashattention3": "flash_attn_interface"}
# Those that we supply to a job that needs them: the distribution, its release, and our module.
SUPPLIED = {
    "flash_attn": ("flash-attn", "2.8.3", "_flash_attn"),
    "flash_attn_interface": ("flash-attn-3", "3.0.0", "_flash_attn"),
    "grouped_gemm": ("grouped-gemm", "1.1.4", "_grouped_gemm"),
    "triton": ("triton", "3.5.0", "_triton"),
    "transformer_engine": ("transformer-engine", "2.9.0", "_transformer_engine"),
    "fused_weight_gradient_mlp_cuda": ("apex", "0.1", "_transformer_engine"),
}
# These import them as if they were optional, but by default fail later without them.
SUPPLIED_TO = {"megatron.core": ("transformer_engine", "fused_weight_gradient_mlp_cuda")}
BUILT_ON_JAX = frozenset({"flax", "optax", "equinox", "haiku", "chex"})
# They copy buffers to and from JAX's devices, so they must know that those are CPUs.
MOVE_JAX_BUFFERS = ("orbax.",)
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
    "webdataset",
)
# Their types annotate arrays, so a file that imports them may hold contracts.
ANNOTATE_ARRAYS = ("jaxtyping",)
# Their modules are to JAX what `torch.nn`'s are to torch: part of the framework, not user code.
DEFINE_JAX_MODULES = ("flax", "equinox")
# Where libraries keep what they download or compile. A dry run writes there for real.
DOWNLOAD_CACHES = (
    *("$HF_HOME", "$HF_HUB_CACHE", "$HF_XET_CACHE", "$HF_MODULES_CACHE", "$TRITON_CACHE_DIR"),
    *(f"$XDG_CACHE_HOME/{name}" for name in ("huggingface", "triton", "matplotlib", "pip")),
    *("$HF_DATASETS_CACHE/downloads", "$HF_HOME/datasets/downloads"),
    *("$XDG_CACHE_HOME/huggingface/datasets/downloads", "~/.lightning/chunks"),
)
# Caches of what a job computed, perhaps from a model's output. They are guarded like any folder.
RESULT_CACHES = (
    *("$HF_DATASETS_CACHE", "$HF_METRICS_CACHE", "$HF_DATASETS_CACHE/downloads/extracted"),
    *(
        f"{home}/{name}"
        for home in ("$HF_HOME", "$XDG_CACHE_HOME/huggingface")
        for name in ("datasets", "metrics", "datasets/downloads/extracted")
    ),
)
# Set in every dry run, so that they hold in the job's children too.
RUN_VARIABLES = {
    "HF_HUB_DISABLE_XET": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "USE_TORCH_XLA": "0",
    "WANDB_ERROR_REPORTING": "false",
}
# The variable that names a tracker's server, its usual host, and the variables that turn it off.
TRACKERS = {
    "wandb": ("WANDB_BASE_URL", "api.wandb.ai", {"WANDB_MODE": "disabled"}),
    "comet_ml": (
        "COMET_URL_OVERRIDE",
        "www.comet.com",
        {"COMET_START_ONLINE": "0", "COMET_AUTO_LOG_DISABLE": "1"},
    ),
}
# Requests that a download needs and that change nothing: the method, the host and the path.
READING_REQUESTS = (
    r"POST [^/]+/api/(models|datasets|spaces|buckets)/([^/]+/){1,2}paths-info(/.*)?",  # the Hub
    r"POST (oauth2\.googleapis\.com|accounts\.google\.com/o/oauth2)/token",
    r"POST (sts\.googleapis\.com/v1|www\.googleapis\.com/oauth2/v4)/token",
    r"POST login\.microsoftonline\.com/[^/]+/oauth2(/v2\.0)?/token",
    r"POST sts(\.[\w-]+)?\.amazonaws\.com/",
    r"PUT 169\.254\.169\.254/latest/api/token",
)
# A launch line's first word or module: the module here that reads the line, and its function.
LAUNCHERS = {
    "accelerate": ("_accelerate_launch", "parse_command"),
    "-m accelerate.commands.accelerate_cli": ("_accelerate_launch", "parse_command"),
    "accelerate-launch": ("_accelerate_launch", "parse"),
    "-m accelerate.commands.launch": ("_accelerate_launch", "parse"),
    "deepspeed": ("_deepspeed_launch", "parse"),
    "ds": ("_deepspeed_launch", "parse"),
    "-m deepspeed.launcher.runner": ("_deepspeed_launch", "parse"),
}
# Progress bars that hand on the items of their first argument, and those that stand for `range`.
PROGRESS_BARS, COUNTING_BARS = ("tqdm", "track"), ("trange",)
# They compile a function from its bytecode, so a file that imports them gets no probes.
COMPILE_BYTECODE = frozenset({"numba"})
# The generators of these modules hand on each item of one iterator.
PASS_ITEMS_ON = ("tqdm", "rich.progress", "accelerate.data_loader")
# A namespace package runs no code as it is imported, so we wait for this module in it.
IN_NAMESPACE = {"orbax": "orbax.checkpoint"}
# The fields of a flax module that say where it was called, and not what it is.
FIELDS_OF_A_CALL = ("parent",)
# Functions that open a file in C or Rust, past the file hooks, and the name of their path.
READ_IN_C = {
    "cv2": {"imread": "filename", "imreadmulti": "filename"},
    "pyarrow": {"memory_map": "path", "input_stream": "source"},
    "pyarrow.csv": {"read_csv": "input_file", "open_csv": "input_file"},
    "pyarrow.dataset": {"dataset": "source"},
    "pyarrow.feather": {"read_table": "source"},
    "pyarrow.ipc": {
        "RecordBatchFileReader.__init__": "source",
        "RecordBatchStreamReader.__init__": "source",
    },
    "pyarrow.json": {"read_json": "input_file", "open_json": "input_file"},
    "pyarrow.parquet": {
        **{"ParquetFile.__init__": "source", "ParquetDataset.__init__": "path_or_paths"},
        **{"read_table": "source", "read_schema": "where", "read_metadata": "where"},
    },
    "tokenizers": {"Tokenizer.from_file": "path"},
    "torchvision.io": {"read_file": "path"},
    "torchvision.io.image": {"read_file": "path"},
}
# Methods that match a pattern of paths, and find nothing where a folder is missing.
SEARCH_FOLDERS = {"fsspec.implementations.local": ("LocalFileSystem", "glob")}
# A notebook may import these without installing them.
COME_WITH_NOTEBOOKS = ("IPython", "ipywidgets", "google", "kaggle_secrets")
# In a notebook no plot opens a window, and pip installs nothing, however it is started.
NOTEBOOK_VARIABLES = {"MPLBACKEND": "agg", "PIP_DRY_RUN": "1"}

# For `shapespec shapes --annotate`: the library whose annotations it writes where a project has
# them, and those whose decorators read a function's annotations for their own ends.
SHAPE_TYPES = "jaxtyping"
READ_ANNOTATIONS = ("triton", "numba")
