"""The variables that change how torch and its native libraries behave, on any machine."""

PREFIXES = (
    *("TORCH", "PYTORCH", "ATEN_", "C10_", "GLOG_", "KINETO", "TRITON_", "PYTHONHASHSEED"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "NPY_"),
    *("CUBLAS", "CUDNN", "CUDA_LAUNCH_", "NVIDIA_TF32", "NCCL_"),
)
