//go:build cpython

/* Entering and leaving Go: the GIL, errors, and releases that wait for the next call. */
#include "module.h"

__thread Thread thread;
Package package;

static int attend(void) {
    if (refuse_if_forked() < 0 || deliver_interrupt() < 0) return -1;
    withdraw_mirrors();
    return 0;
}

int begin_call(Thread *t) {
    if (atomic_load_explicit(&needs_attention, memory_order_relaxed) && attend() < 0) return -1;
    t->holds_gil = 1;
    t->is_interruptible = 0;
    return 0;
}

void give_up_gil(Thread *t) {
    if (t->holds_gil) {
        t->holds_gil = 0;
        t->suspended = PyEval_SaveThread();
    }
}

void take_gil_back(Thread *t) {
    t->holds_gil = 0;
    if (t->suspended) {
        PyThreadState *state = t->suspended;
        t->suspended = NULL;
        PyEval_RestoreThread(state);
        withdraw_mirrors();
    }
}

/* build_extension.py puts these three into gopy's module, so that Go never waits for the GIL there. */
int mcpy_begin_gopy(void) {
    if (begin_call(&thread) < 0) return -1;
    give_up_gil(&thread);
    return 0;
}

void mcpy_fail_gopy(char *text) { thread.gopy_failure = text; }

void mcpy_end_gopy(void) {
    char *failure = thread.gopy_failure;
    thread.gopy_failure = NULL;
    take_gil_back(&thread);
    if (failure) PyErr_SetString(PyExc_RuntimeError, failure);
    free(failure);
}

int end_call(Thread *t, mc_status status) {
    take_gil_back(t);
    if (status == MC_OK) {
        drop_objects();
        return 0;
    }
    const char *text = mc_last_error();
    PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    if (message) {
        raise_error(status, message);
        Py_DECREF(message);
    }
    return -1;
}

PyObject *raise_error(mc_status status, PyObject *message) {
    PyObject *error = thread.raised;
    thread.raised = NULL;
    drop_objects();
    if (error && status == MC_ERROR_CALLBACK) {
        PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(error)), error, PyException_GetTraceback(error));
        return NULL;
    }
    Py_XDECREF(error);
    if (status == MC_ERROR_INTERRUPTED && deliver_interrupt() < 0) return NULL;
    /* The package binds its ops before it configures the module. */
    if (!package.make_error) return PyErr_Format(PyExc_ImportError, "%U; rebuild the extension", message);
    if ((error = PyObject_CallFunction(package.make_error, "iO", status, message))) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

void release_now(mc_handle *handles, int count) {
    if (!is_forked) mcpy_release(handles, count);
}

/* The GIL guards these. */
static mc_handle pending[MAX_PENDING];
static int pending_count;

void release_later(mc_handle handle) {
    pending[pending_count++] = handle;
    if (pending_count == MAX_PENDING) release_pending();
}

void take_pending(mcpy_call *call, mc_handle *room) {
    for (int i = 0; i < pending_count; i++) room[i] = pending[i];
    call->releases = room;
    call->nreleases = pending_count;
    pending_count = 0;
}

void release_pending(void) {
    if (pending_count) {
        int count = pending_count;
        pending_count = 0;
        release_now(pending, count);
    }
    drop_objects();
}

typedef struct Dropped {
    PyObject *object;
    struct Dropped *next;
} Dropped;

static _Atomic(Dropped *) dropped;

void mcpy_drop_later(uintptr_t object) {
    Dropped *entry = malloc(sizeof *entry);
    if (!entry) return;
    entry->object = (PyObject *)object;
    entry->next = atomic_load(&dropped);
    while (!atomic_compare_exchange_weak(&dropped, &entry->next, entry)) {}
}

void drop_objects(void) {
    /* Dropping one object can release more. The outermost call takes those too, so the stack stays shallow. */
    static __thread int dropping;
    if (!atomic_load_explicit(&dropped, memory_order_relaxed) || dropping) return;
    dropping = 1;
    for (Dropped *entry; (entry = atomic_exchange(&dropped, NULL));) {
        while (entry) {
            Dropped *next = entry->next;
            withdraw_mirrors();
            Py_DECREF(entry->object);
            free(entry);
            entry = next;
        }
    }
    dropping = 0;
}
