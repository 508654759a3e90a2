/* Python.h, for all C in the build, so that the result runs on Python 3.11 whichever headers built it. */
#ifndef MESHCAST_STABLE_ABI_H
#define MESHCAST_STABLE_ABI_H

#ifndef Py_LIMITED_API
#define Py_LIMITED_API 0x030B0000
#endif

/* From 3.13 on, the headers no longer pick these, without which older Pythons refuse formats such as "y#". */
#define PY_SSIZE_T_CLEAN
#define PyArg_Parse _PyArg_Parse_SizeT
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#define PyArg_ParseTupleAndKeywords _PyArg_ParseTupleAndKeywords_SizeT
#define PyObject_CallFunction _PyObject_CallFunction_SizeT
#define PyObject_CallMethod _PyObject_CallMethod_SizeT
#define Py_BuildValue _Py_BuildValue_SizeT

#include <Python.h>

/* Some headers from 3.12 on take no reference here, but Python 3.11 still counts those to these objects. */
#undef Py_RETURN_NONE
#undef Py_RETURN_NOTIMPLEMENTED
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)

#endif
