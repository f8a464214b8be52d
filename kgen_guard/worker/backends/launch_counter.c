/* Linked into a candidate's CUDA extension with --wrap, to count its kernel launches or suppress them. */

#include <stddef.h>

typedef struct { unsigned x, y, z; } dim3;

int kgen_guard_launches = 0;
int kgen_guard_suppress = 0;

#define WRAP(name, parameters, arguments)                       \
    extern int __real_##name parameters __attribute__((weak));  \
    int __wrap_##name parameters {                              \
        kgen_guard_launches++;                                  \
        return kgen_guard_suppress ? 0 : __real_##name arguments; \
    }

#define WRAP_LAUNCH(name)                                                                    \
    WRAP(name, (void *kernel, dim3 grid, dim3 block, void **args, size_t shared, void *stream), \
         (kernel, grid, block, args, shared, stream))

WRAP_LAUNCH(cudaLaunchKernel)
WRAP_LAUNCH(cudaLaunchKernel_ptsz)
WRAP_LAUNCH(__cudaLaunchKernel)
WRAP_LAUNCH(__cudaLaunchKernel_ptsz)
WRAP_LAUNCH(cudaLaunchCooperativeKernel)
WRAP(cudaLaunchKernelExC, (void *config, void *kernel, void **args), (config, kernel, args))
