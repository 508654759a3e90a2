/* An MPI library, over a real one, whose connections to process 2 close once a file named "closed" exists.
 * Like one over TCP, it notices only when it sends. */
#define _POSIX_C_SOURCE 200809L
#include <mpi.h>
#include <unistd.h>

int MPI_Isend(const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm, MPI_Request *request) {
    if (to == 2 && access("closed", F_OK) == 0) return MPI_ERR_OTHER;
    return PMPI_Isend(data, count, type, to, tag, comm, request);
}
