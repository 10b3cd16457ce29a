/* A fake libamdhip64 with two GPUs, whose kernels run in the emulator. fake_hip.py supplies the hooks.
 * It is compiled against AMD's own header, so each function has the real one's signature and status codes. */
#define __HIP_PLATFORM_AMD__
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <stdbool.h>
#include <string.h>

enum { DEVICE_COUNT = 2 };

/* Each hook returns 0 on failure, and writes the error message to fake_hip_error_message. */
intptr_t (*fake_hip_load)(int device, const void *image, size_t size);
intptr_t (*fake_hip_find)(hipModule_t module, const char *name);
intptr_t (*fake_hip_launch)(int device, hipFunction_t function, const unsigned *grid, unsigned thread_count,
                            unsigned shared_bytes, hipStream_t stream, void **params);
intptr_t (*fake_hip_begin_capture)(hipStream_t stream);
intptr_t (*fake_hip_end_capture)(hipStream_t stream);
intptr_t (*fake_hip_launch_graph)(int device, hipGraphExec_t graph, hipStream_t stream);
intptr_t (*fake_hip_destroy_graph)(hipGraphExec_t graph);
char fake_hip_error_message[2048];

static bool initialized;
static _Thread_local int current_device;

static hipError_t set_error(hipError_t status, const char *message) {
    strcpy(fake_hip_error_message, message);
    return status;
}

const char *hipGetErrorString(hipError_t status) { return fake_hip_error_message; }

hipError_t hipInit(unsigned flags) {
    initialized = flags == 0;
    return initialized ? hipSuccess : set_error(hipErrorInvalidValue, "the flags must be 0");
}

hipError_t hipGetDevice(int *device) {
    *device = current_device;
    return initialized ? hipSuccess : set_error(hipErrorNotInitialized, "hipInit has not been called");
}

hipError_t hipSetDevice(int device) {
    if (device < 0 || device >= DEVICE_COUNT) return set_error(hipErrorInvalidDevice, "invalid device ordinal");
    current_device = device;
    return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    const Elf64_Ehdr *header = image;
    if (memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_machine != EM_AMDGPU)
        return set_error(hipErrorInvalidImage, "device kernel image is invalid");
    /* The API passes no image size. The section header table ends the ELF file. */
    *module = (hipModule_t)fake_hip_load(current_device, image, header->e_shoff + header->e_shnum * header->e_shentsize);
    return *module ? hipSuccess : hipErrorInvalidImage;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    *function = (hipFunction_t)fake_hip_find(module, name);
    return *function ? hipSuccess : hipErrorNotFound;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void **params, void **extra) {
    if (!params || extra || block_y != 1 || block_z != 1)
        return set_error(hipErrorInvalidValue, "the fake runtime needs a 1-D block and params, without extra");
    /* HIP stores the grid size as a 32-bit thread count. */
    if (!grid_x || !grid_y || !grid_z || (uint64_t)grid_x * block_x > UINT32_MAX)
        return set_error(hipErrorInvalidConfiguration, "invalid configuration argument");
    const unsigned grid[] = {grid_x, grid_y, grid_z};
    bool succeeded = fake_hip_launch(current_device, function, grid, block_x, shared_bytes, stream, params);
    return succeeded ? hipSuccess : hipErrorLaunchFailure;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    if (!stream) return set_error(hipErrorStreamCaptureUnsupported, "the null stream cannot be captured");
    if (mode != hipStreamCaptureModeRelaxed) return set_error(hipErrorInvalidValue, "expected the relaxed mode");
    return fake_hip_begin_capture(stream) ? hipSuccess : hipErrorIllegalState;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    *graph = (hipGraph_t)fake_hip_end_capture(stream);
    return *graph ? hipSuccess : hipErrorIllegalState;
}

/* A graph and its executable have one handle here, which lasts until the executable is destroyed. */
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *graph_exec, hipGraph_t graph, unsigned long long flags) {
    *graph_exec = (hipGraphExec_t)graph;
    return flags ? set_error(hipErrorInvalidValue, "the flags must be 0") : hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return hipSuccess; }

hipError_t hipGraphLaunch(hipGraphExec_t graph_exec, hipStream_t stream) {
    return fake_hip_launch_graph(current_device, graph_exec, stream) ? hipSuccess : hipErrorLaunchFailure;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t graph_exec) {
    return fake_hip_destroy_graph(graph_exec) ? hipSuccess : hipErrorInvalidValue;
}
