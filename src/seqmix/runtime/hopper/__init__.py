"""What all Hopper back ends share: compiling CUDA C++ with NVRTC, launching it, and the headers in include/."""
