/* tilewire_kernels._launcher: loads compiled kernels and launches them. `_launcher.pyi` describes its functions. */
#define Py_LIMITED_API 0x030C0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "driver.h"

enum { MAX_PARAMS = 192, MAX_MAPS = 8, MAX_BUFFERS = 48, ALIGNMENT = 16 };
enum { IMMEDIATE, POINTER, TENSOR_MAP };

/* A launch sequence is a series of Launch records, each followed by its Params. A TensorMapSpec follows each map. */
typedef struct {
    int64_t kind, slot;
    int64_t value; /* The argument's bits, or a byte offset into the slot's buffer. */
} Param;

static const char CAPSULE[] = "tilewire_kernels._launcher.Device";
static const char GRAPH_CAPSULE[] = "tilewire_kernels._launcher.Graph";
static PyObject *DeviceError;

static PyObject *raise_error(const Device *device, const char *action, int status) {
    const char *message = device_get_error_string(device, status);
    return PyErr_Format(DeviceError, "%s failed: %s (status %d)", action, message, status);
}

static int run_sequence(const Device *device, const char *cursor, const char *end, void *stream,
                        const uint64_t *buffers) {
    uint64_t values[MAX_PARAMS];
    void *params[MAX_PARAMS];
    TensorMap maps[MAX_MAPS];
    int status = 0;
    while (cursor < end && !status) {
        const Launch *launch = (const Launch *)cursor;
        TensorMap *map = maps;
        cursor += sizeof *launch;
        for (int i = 0; i < launch->param_count && !status; i++) {
            const Param *param = (const Param *)cursor;
            cursor += sizeof *param;
            /* The driver reads as many bytes as the parameter has, which on a little-endian host are the low ones. */
            values[i] = param->value + (param->kind == IMMEDIATE ? 0 : buffers[param->slot]);
            params[i] = &values[i];
            if (param->kind == TENSOR_MAP) {
                status = device_encode_map(device, (const TensorMapSpec *)cursor, values[i], map);
                cursor += sizeof(TensorMapSpec);
                params[i] = map++;
            }
        }
        if (!status) status = device_launch(device, launch, stream, params);
    }
    return status;
}

static PyObject *run_launches(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    if (nargs < 3 || nargs > 3 + MAX_BUFFERS)
        return PyErr_Format(PyExc_TypeError, "run takes a device, launches, a stream and up to %d addresses",
                            MAX_BUFFERS);
    const Device *device = PyCapsule_GetPointer(args[0], CAPSULE);
    char *launches;
    Py_ssize_t length;
    if (!device || PyBytes_AsStringAndSize(args[1], &launches, &length)) return NULL;
    void *stream = PyLong_AsVoidPtr(args[2]);
    uint64_t buffers[MAX_BUFFERS];
    for (Py_ssize_t i = 3; i < nargs; i++) buffers[i - 3] = (uint64_t)PyLong_AsVoidPtr(args[i]) & -(uint64_t)ALIGNMENT;
    if (PyErr_Occurred()) return NULL;

    int status;
    intptr_t previous;
    Py_BEGIN_ALLOW_THREADS /* A launch blocks while the stream's queue is full. */
    if (!(status = device_enter(device, &previous))) {
        status = run_sequence(device, launches, launches + length, stream, buffers);
        device_leave(device, previous);
    }
    Py_END_ALLOW_THREADS
    return status ? raise_error(device, "launching a kernel", status) : Py_NewRef(Py_None);
}

static PyObject *load_kernel(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    const char *image, *entry;
    Py_ssize_t length;
    int shared_bytes, status;
    if (!PyArg_ParseTuple(args, "Oy#si", &capsule, &image, &length, &entry, &shared_bytes)) return NULL;
    const Device *device = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!device) return NULL;
    void *function = NULL;
    intptr_t previous;
    if (!(status = device_enter(device, &previous))) {
        status = device_load_kernel(device, image, entry, shared_bytes, &function);
        device_leave(device, previous);
    }
    return status ? raise_error(device, "loading a kernel", status) : PyLong_FromVoidPtr(function);
}

/* A graph's capsule points to its executable, and its context is a reference to the device's capsule. */
static const Device *get_graph_device(PyObject *graph) {
    return PyCapsule_GetPointer(PyCapsule_GetContext(graph), CAPSULE);
}

static void destroy_graph(PyObject *graph) {
    device_destroy_graph(get_graph_device(graph), PyCapsule_GetPointer(graph, GRAPH_CAPSULE));
    Py_DECREF(PyCapsule_GetContext(graph));
}

static PyObject *capture_graph(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *launch, *result = NULL, *exception = NULL, *graph = NULL;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "OKO", &capsule, &stream, &launch)) return NULL;
    const Device *device = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!device) return NULL;
    void *graph_exec = NULL;
    intptr_t previous;
    int status = device_enter(device, &previous);
    if (!status) {
        if (!(status = device_begin_capture(device, (void *)stream))) {
            result = PyObject_CallNoArgs(launch);
            exception = PyErr_GetRaisedException();
            status = device_end_capture(device, (void *)stream, &graph_exec);
        }
        device_leave(device, previous);
    }
    if (result && !status && (graph = PyCapsule_New(graph_exec, GRAPH_CAPSULE, destroy_graph)))
        PyCapsule_SetContext(graph, Py_NewRef(capsule));
    else if (graph_exec) device_destroy_graph(device, graph_exec);
    Py_XDECREF(result);
    if (exception) PyErr_SetRaisedException(exception);
    return graph || PyErr_Occurred() ? graph : raise_error(device, "capturing a graph", status);
}

static PyObject *launch_graph(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *graph;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "OK", &graph, &stream)) return NULL;
    void *graph_exec = PyCapsule_GetPointer(graph, GRAPH_CAPSULE);
    if (!graph_exec) return NULL;
    const Device *device = get_graph_device(graph);
    int status;
    intptr_t previous;
    Py_BEGIN_ALLOW_THREADS
    if (!(status = device_enter(device, &previous))) {
        status = device_launch_graph(device, graph_exec, (void *)stream);
        device_leave(device, previous);
    }
    Py_END_ALLOW_THREADS
    return status ? raise_error(device, "launching a graph", status) : Py_NewRef(Py_None);
}

static void close_device(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, CAPSULE)); }

static PyObject *open_device(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *library, *error_message;
    int is_hip, ordinal;
    if (!PyArg_ParseTuple(args, "spi", &library, &is_hip, &ordinal)) return NULL;
    Device *device = device_open(library, is_hip, &error_message);
    if (!device) return PyErr_Format(DeviceError, "cannot use %s: %s", library, error_message);
    int status = device_init(device, ordinal);
    PyObject *capsule =
        status ? raise_error(device, "opening the GPU", status) : PyCapsule_New(device, CAPSULE, close_device);
    if (!capsule) free(device);
    return capsule;
}

static PyMethodDef methods[] = {
    {"open_device", open_device, METH_VARARGS, NULL},
    {"load", load_kernel, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))run_launches, METH_FASTCALL, NULL},
    {"capture_graph", capture_graph, METH_VARARGS, NULL},
    {"launch_graph", launch_graph, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__launcher(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_launcher", .m_size = -1, .m_methods = methods};
    PyObject *errors = PyImport_ImportModule("tilewire_kernels.errors");
    DeviceError = errors ? PyObject_GetAttrString(errors, "DeviceError") : NULL;
    Py_XDECREF(errors);
    PyObject *module = DeviceError ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddIntMacro(module, MAX_PARAMS) || PyModule_AddIntMacro(module, MAX_MAPS) ||
                   PyModule_AddIntMacro(module, MAX_MAP_RANK) || PyModule_AddIntMacro(module, IMMEDIATE) ||
                   PyModule_AddIntMacro(module, POINTER) || PyModule_AddIntMacro(module, TENSOR_MAP)))
        Py_CLEAR(module);
    return module;
}
