/* Accesses one GPU through the CUDA or HIP library that the process has already loaded.
 * No vendor library is linked and no vendor header is included, so one build supports both. */
#ifndef TILEWIRE_DRIVER_H
#define TILEWIRE_DRIVER_H

#include <stdbool.h>
#include <stdint.h>

#define MAX_MAP_RANK 5

/* `runtime/linker.py` writes these two records as 64-bit words, in this order. */
typedef struct {
    int64_t function, grid[3], threads, shared_bytes;
    int64_t overlaps_previous; /* Programmatic dependent launch: the kernel itself waits for the previous one. */
    int64_t param_count;
} Launch;

typedef struct {
    int64_t element_type, swizzle, rank;
    int64_t sizes[MAX_MAP_RANK], byte_strides[MAX_MAP_RANK], block[MAX_MAP_RANK]; /* Innermost first. */
} TensorMapSpec;

typedef struct {
    _Alignas(64) uint64_t opaque[16];
} TensorMap;

typedef struct Device Device;

/* Functions that return int return the vendor's status code, which is 0 for success. */
Device *device_open(const char *library, bool is_hip, const char **error_message);
int device_init(Device *device, int ordinal);
const char *device_get_error_string(const Device *device, int status);

/* Make the device current for this thread, and later restore the previous one. */
int device_enter(const Device *device, intptr_t *previous);
void device_leave(const Device *device, intptr_t previous);

int device_load_kernel(const Device *device, const void *image, const char *entry, int shared_bytes, void **function);
int device_encode_map(const Device *device, const TensorMapSpec *spec, uint64_t address, TensorMap *map);
int device_launch(const Device *device, const Launch *launch, void *stream, void **params);

/* Between these two calls, work on `stream` is recorded instead of run. `device_end_capture` always ends the capture. */
int device_begin_capture(const Device *device, void *stream);
int device_end_capture(const Device *device, void *stream, void **graph_exec);
int device_launch_graph(const Device *device, void *graph_exec, void *stream);
void device_destroy_graph(const Device *device, void *graph_exec);

#endif
