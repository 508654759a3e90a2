//go:build cpython

/* Calls from Go back into Python. */
#include "module.h"

#include <pthread.h>
#include <unistd.h>

/* Keeps any exception for the Python code that called Go, and returns whether there was one. */
static int32_t keep_exception(void) {
    if (!PyErr_Occurred()) return 0;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_CLEAR(thread.raised);
    Py_XDECREF(traceback);
    Py_XDECREF(type);
    thread.raised = error;
    return 1;
}

/* At exit, Python ends a daemon thread that asks for the GIL. Go's frames cannot be
 * unwound, so such a thread waits here for the process to end. */
static void wait_for_exit(void *unused) {
    for (;;) pause();
}

static void end_forked_child(void) {
    fputs("meshcast: a process that was forked inside a callback must leave with os._exit; use the spawn start method\n", stderr);
    _exit(1);
}

/* Runs body with the GIL, and returns whether it raised. Python may call Go again, so
 * the state of the interrupted call is put aside. */
static int32_t run_python(void (*body)(void *), void *argument) {
    Thread *t = &thread;
    int32_t failed;
    pthread_cleanup_push(wait_for_exit, NULL);
    /* A call through the C ABI has told us nothing about the GIL. */
    int held_gil = t->holds_gil, was_suspended = t->suspended != NULL, is_foreign = !held_gil && !was_suspended;
    PyGILState_STATE gil = is_foreign ? PyGILState_Ensure() : PyGILState_LOCKED;
    take_gil_back(t);
    withdraw_mirrors();
    t->callback_depth++;
    body(argument);
    t->callback_depth--;
    /* A KeyboardInterrupt that the callback caught must not stop the call around it. */
    if (!PyErr_Occurred()) deliver_interrupt();
    failed = keep_exception();
    if (is_forked) end_forked_child();
    withdraw_mirrors();
    t->holds_gil = !is_foreign;
    if (was_suspended) give_up_gil(t);
    if (is_foreign) PyGILState_Release(gil);
    pthread_cleanup_pop(0);
    return failed;
}

static void watch(void *unused) { watch_interrupts(); }

int32_t mcpy_let_others_run(void) {
    Thread *t = &thread;
    int32_t failed = 0;
    if (is_main(t) && !t->is_interruptible) {
        if (may_watch_interrupts()) failed = run_python(watch, NULL);
        t->is_interruptible = 1;
    }
    give_up_gil(t);
    return failed;
}

typedef struct {
    char *file;
    int32_t capacity, *line;
} Site;

static void find_site(void *argument) {
    Site *found = argument;
    PyObject *site = PyObject_CallNoArgs(package.site);
    const char *name;
    if (site && PyArg_ParseTuple(site, "yi", &name, found->line)) snprintf(found->file, (size_t)found->capacity, "%s", name);
    Py_XDECREF(site);
}

int32_t mcpy_site(char *file, int32_t capacity, int32_t *line) { return run_python(find_site, &(Site){file, capacity, line}); }

static void warn(void *message) { Py_XDECREF(PyObject_CallFunction(package.warn, "s", message)); }

int32_t mcpy_warn(const char *message) { return run_python(warn, (void *)message); }

/* Reads the handles of a tuple of tensors and Nones. */
static mc_handle *handles_of(PyObject *tensors) {
    Py_ssize_t count = PyTuple_Size(tensors);
    mc_handle *handles = calloc((size_t)count + 1, sizeof *handles);
    if (!handles) return (mc_handle *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(tensors, i);
        if (is_tensor(item)) {
            handles[i] = ((Tensor *)item)->handle;
        } else if (item != Py_None) {
            free(handles);
            return (mc_handle *)PyErr_Format(PyExc_TypeError, "a callback must return tensors and Nones");
        }
    }
    return handles;
}

typedef struct {
    PyObject *function;
    mc_handle scope;
    const mc_handle *args;
    int32_t nargs;
    /* A tuple, and the handles of its tensors. */
    PyObject *returned;
    mc_handle *results;
    int32_t count;
} Invocation;

static void invoke(void *argument) {
    Invocation *call = argument;
    mc_handle outer_scope = thread.scope;
    thread.scope = call->scope;
    drop_objects();
    PyObject *tensors = wrap_tensors(call->args, call->nargs);
    PyObject *returned = tensors && check_callback_depth() == 0 ? PyObject_CallFunctionObjArgs(call->function, tensors, NULL) : NULL;
    call->returned = returned ? PySequence_Tuple(returned) : NULL;
    if (call->returned && (call->results = handles_of(call->returned))) call->count = (int32_t)PyTuple_Size(call->returned);
    Py_XDECREF(returned);
    Py_XDECREF(tensors);
    replace_scope(outer_scope);
}

int32_t mcpy_invoke(uintptr_t function, mc_handle scope, const mc_handle *args, int32_t nargs,
                    mc_handle **results, int32_t *count, uintptr_t *keeper) {
    Invocation call = {(PyObject *)function, scope, args, nargs};
    if (run_python(invoke, &call)) {
        free(call.results);
        if (call.returned) mcpy_drop_later((uintptr_t)call.returned);
        return 1;
    }
    *results = call.results;
    *count = call.count;
    *keeper = (uintptr_t)call.returned;
    return 0;
}
