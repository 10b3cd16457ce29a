#include "driver.h"

#include <dlfcn.h>
#include <stdlib.h>

/* From cuda.h. */
enum {
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
};

/* The same value in cuda.h and hip_runtime_api.h. It lets torch's allocator query events during a capture. */
enum { STREAM_CAPTURE_MODE_RELAXED = 2 };

typedef struct {
    int id;
    _Alignas(8) int value[16];
} CudaLaunchAttribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    CudaLaunchAttribute *attributes;
    unsigned attribute_count;
} CudaLaunchConfig;

struct Device {
    bool is_hip;
    intptr_t context; /* The handle to make current: the primary context on CUDA, the ordinal on HIP. */
    int (*init)(unsigned flags);
    int (*load_module)(void **module, const void *image);
    int (*get_function)(void **function, void *module, const char *name);
    struct {
        int (*begin_capture)(void *stream, int mode);
        int (*end_capture)(void *stream, void **graph);
        int (*instantiate)(void **graph_exec, void *graph, unsigned long long flags);
        int (*destroy)(void *graph);
        int (*launch)(void *graph_exec, void *stream);
        int (*destroy_exec)(void *graph_exec);
    } graph;
    struct {
        int (*error_string)(int status, const char **text);
        int (*get_device)(int *device, int ordinal);
        int (*retain_context)(void **context, int device);
        int (*get_context)(void **context);
        int (*set_context)(void *context);
        int (*set_attribute)(void *function, int attribute, int value);
        int (*launch)(const CudaLaunchConfig *config, void *function, void **params, void **extra);
        int (*encode_map)(TensorMap *map, int type, uint32_t rank, void *address, const int64_t *sizes,
                          const int64_t *byte_strides, const uint32_t *block, const uint32_t *element_strides,
                          int interleave, int swizzle, int promotion, int fill);
    } cuda;
    struct {
        const char *(*error_string)(int status);
        int (*get_device)(int *ordinal);
        int (*set_device)(int ordinal);
        int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **params,
                      void **extra);
    } hip;
};

#define BIND(field, name) (*(void **)&device->field = dlsym(library, name))

#define BIND_GRAPH(prefix, begin_capture_name)                                                                     \
    (BIND(graph.begin_capture, begin_capture_name) && BIND(graph.end_capture, prefix "StreamEndCapture") &&        \
     BIND(graph.instantiate, prefix "GraphInstantiateWithFlags") && BIND(graph.destroy, prefix "GraphDestroy") &&  \
     BIND(graph.launch, prefix "GraphLaunch") && BIND(graph.destroy_exec, prefix "GraphExecDestroy"))

static bool bind_cuda(Device *device, void *library) {
    return BIND(init, "cuInit") && BIND(load_module, "cuModuleLoadData") && BIND(get_function, "cuModuleGetFunction") &&
           BIND(cuda.error_string, "cuGetErrorString") && BIND(cuda.get_device, "cuDeviceGet") &&
           BIND(cuda.retain_context, "cuDevicePrimaryCtxRetain") && BIND(cuda.get_context, "cuCtxGetCurrent") &&
           BIND(cuda.set_context, "cuCtxSetCurrent") && BIND(cuda.set_attribute, "cuFuncSetAttribute") &&
           BIND(cuda.launch, "cuLaunchKernelEx") && BIND(cuda.encode_map, "cuTensorMapEncodeTiled") &&
           BIND_GRAPH("cu", "cuStreamBeginCapture_v2");
}

static bool bind_hip(Device *device, void *library) {
    return BIND(init, "hipInit") && BIND(load_module, "hipModuleLoadData") &&
           BIND(get_function, "hipModuleGetFunction") && BIND(hip.error_string, "hipGetErrorString") &&
           BIND(hip.get_device, "hipGetDevice") && BIND(hip.set_device, "hipSetDevice") &&
           BIND(hip.launch, "hipModuleLaunchKernel") && BIND_GRAPH("hip", "hipStreamBeginCapture");
}

Device *device_open(const char *path, bool is_hip, const char **error_message) {
    void *library = dlopen(path, RTLD_NOW);
    Device *device = library ? calloc(1, sizeof *device) : NULL;
    if (device && (is_hip ? bind_hip : bind_cuda)(device, library)) {
        device->is_hip = is_hip;
        return device;
    }
    const char *reason = dlerror();
    *error_message = reason ? reason : "out of memory";
    free(device);
    return NULL;
}

int device_init(Device *device, int ordinal) {
    int status = device->init(0), handle;
    device->context = ordinal;
    if (status || device->is_hip) return status;
    void *context = NULL;
    if (!(status = device->cuda.get_device(&handle, ordinal))) status = device->cuda.retain_context(&context, handle);
    device->context = (intptr_t)context;
    return status;
}

const char *device_get_error_string(const Device *device, int status) {
    const char *text = NULL;
    if (device->is_hip) text = device->hip.error_string(status);
    else device->cuda.error_string(status, &text);
    return text ? text : "unknown error";
}

static int make_current(const Device *device, intptr_t context) {
    return device->is_hip ? device->hip.set_device((int)context) : device->cuda.set_context((void *)context);
}

int device_enter(const Device *device, intptr_t *previous) {
    int ordinal = 0;
    void *context = NULL;
    int status = device->is_hip ? device->hip.get_device(&ordinal) : device->cuda.get_context(&context);
    *previous = device->is_hip ? ordinal : (intptr_t)context;
    return status || *previous == device->context ? status : make_current(device, device->context);
}

void device_leave(const Device *device, intptr_t previous) {
    if (previous != device->context) make_current(device, previous);
}

int device_load_kernel(const Device *device, const void *image, const char *entry, int shared_bytes, void **function) {
    void *module;
    int status = device->load_module(&module, image);
    if (!status) status = device->get_function(function, module, entry);
    if (status || device->is_hip) return status;
    /* On NVIDIA, a function must opt in to more than 48 KiB of shared memory. */
    return device->cuda.set_attribute(*function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
}

int device_encode_map(const Device *device, const TensorMapSpec *spec, uint64_t address, TensorMap *map) {
    static const uint32_t element_strides[MAX_MAP_RANK] = {1, 1, 1, 1, 1};
    uint32_t block[MAX_MAP_RANK];
    for (int axis = 0; axis < MAX_MAP_RANK; axis++) block[axis] = (uint32_t)spec->block[axis];
    /* The driver takes no stride for the innermost dimension, which is contiguous. */
    return device->cuda.encode_map(map, (int)spec->element_type, (uint32_t)spec->rank, (void *)address, spec->sizes,
                                   spec->byte_strides + 1, block, element_strides, 0, (int)spec->swizzle,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
}

int device_launch(const Device *device, const Launch *launch, void *stream, void **params) {
    void *function = (void *)launch->function;
    unsigned x = launch->grid[0], y = launch->grid[1], z = launch->grid[2];
    unsigned threads = launch->threads, shared_bytes = launch->shared_bytes;
    if (device->is_hip) return device->hip.launch(function, x, y, z, threads, 1, 1, shared_bytes, stream, params, NULL);
    CudaLaunchAttribute pdl = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    CudaLaunchConfig config = {{x, y, z}, {threads, 1, 1}, shared_bytes, stream, &pdl, launch->overlaps_previous};
    return device->cuda.launch(&config, function, params, NULL);
}

int device_begin_capture(const Device *device, void *stream) {
    return device->graph.begin_capture(stream, STREAM_CAPTURE_MODE_RELAXED);
}

int device_end_capture(const Device *device, void *stream, void **graph_exec) {
    void *graph = NULL;
    int status = device->graph.end_capture(stream, &graph);
    if (!status) status = device->graph.instantiate(graph_exec, graph, 0);
    if (graph) device->graph.destroy(graph);
    return status;
}

int device_launch_graph(const Device *device, void *graph_exec, void *stream) {
    return device->graph.launch(graph_exec, stream);
}

void device_destroy_graph(const Device *device, void *graph_exec) { device->graph.destroy_exec(graph_exec); }
