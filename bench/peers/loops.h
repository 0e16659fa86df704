/* The loops that mpi.c times, and the state that they work on. */
#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { BLOCKS = 1024, MAX_DEPTH = 64, MAX_THREADS = 64 };

static int rank, threads;
static size_t offset;
static MPI_Comm comms[MAX_THREADS]; /* one a thread, so that matching is not shared */

/* The state of the case that is running. */
static size_t size;
static int depth;
static MPI_Win win;
static unsigned char *window, *source, *sink;
static uint64_t count;

static void require(bool ok, const char *what)
{
	if (!ok) {
		fprintf(stderr, "mpi: %s\n", what);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static void puts_(long n, int thread)
{
	size_t first = (size_t)thread * depth * size;
	for (; rank == 0 && n > 0; n--) {
		for (size_t i = 0, at = first; i < (size_t)depth; i++, at += size)
			MPI_Put(source + at, size, MPI_BYTE, 1, offset + at, size, MPI_BYTE, win);
		MPI_Win_flush(1, win);
	}
}

static void gets_(long n, int thread)
{
	size_t first = (size_t)thread * depth * size;
	for (; rank == 0 && n > 0; n--) {
		for (size_t i = 0, at = first; i < (size_t)depth; i++, at += size)
			MPI_Get(sink + at, size, MPI_BYTE, 1, offset + at, size, MPI_BYTE, win);
		MPI_Win_flush_local(1, win); /* all that a get needs */
	}
}

/* The blocks of a strided or vector case, and the elements of an accumulate. */
static MPI_Datatype shape, element;
static int shape_count, element_count;

static void shaped_puts(long n, int thread)
{
	(void)thread;
	for (; rank == 0 && n > 0; n--) {
		MPI_Put(source, depth * size, MPI_BYTE, 1, offset, 1, shape, win);
		MPI_Win_flush(1, win);
	}
}

static void shaped_gets(long n, int thread)
{
	(void)thread;
	for (; rank == 0 && n > 0; n--) {
		MPI_Get(sink, depth * size, MPI_BYTE, 1, offset, 1, shape, win);
		MPI_Win_flush_local(1, win);
	}
}

static void accumulates(long n, int thread)
{
	(void)thread;
	for (count += n; rank == 0 && n > 0; n--) {
		MPI_Accumulate(source, element_count, element, 1, offset, shape_count, shape, MPI_SUM, win);
		MPI_Win_flush(1, win);
	}
}

static void fetch_adds(long n, int thread)
{
	(void)thread;
	uint64_t one = 1, old = 0;
	for (; rank == 0 && n > 0; n--, count++) {
		MPI_Fetch_and_op(&one, &old, MPI_UINT64_T, 1, 0, MPI_SUM, win);
		MPI_Win_flush_local(1, win);
	}
	require(rank != 0 || old == count - 1, "the sum is wrong");
}

/* MPI has no destination events. The target watches the last byte of the data, as ucx_perftest does. */
static void put_pingpong(long n, int thread)
{
	(void)thread;
	volatile unsigned char *last = window + size - 1;
	for (; n > 0; n--) {
		unsigned char mark = source[size - 1] = 1 + ++count % 255;
		for (int turn = 0; turn < 2; turn++) {
			if (turn == rank) {
				MPI_Put(source, size, MPI_BYTE, !rank, offset, size, MPI_BYTE, win);
				MPI_Win_flush(!rank, win);
			} else {
				for (unsigned polls = 1; *last != mark; polls++) {
					MPI_Win_sync(win);
					if (polls % 1024 == 0) /* some MPIs move a put only while its target is in a call */
						MPI_Iprobe(MPI_ANY_SOURCE, 0, comms[0], &(int){0}, MPI_STATUS_IGNORE);
				}
			}
		}
	}
}

static void send_pingpong(long n, int thread)
{
	for (long turn = 0; turn < 2 * n; turn++) {
		if (turn % 2 == rank)
			MPI_Send(source, size, MPI_BYTE, !rank, 0, comms[thread]);
		else
			MPI_Recv(sink, size, MPI_BYTE, !rank, 0, comms[thread], MPI_STATUS_IGNORE);
	}
}

/* Rank 1 tells rank 0 that all has come. */
static inline void answer(int thread)
{
	if (rank == 0)
		MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, comms[thread], MPI_STATUS_IGNORE);
	else
		MPI_Send(NULL, 0, MPI_BYTE, 0, 1, comms[thread]);
}

/* Like a queue's stream, it sends from one buffer and is answered once, at the end. */
static void send_stream(long n, int thread)
{
	MPI_Request requests[MAX_DEPTH];
	MPI_Status statuses[MAX_DEPTH];
	unsigned char *mine = sink + (size_t)thread * depth * size;
	for (; n > 0; n--) {
		for (int i = 0; i < depth; i++) {
			if (rank == 0)
				MPI_Isend(source, size, MPI_BYTE, 1, 0, comms[thread], &requests[i]);
			else
				MPI_Irecv(mine + i * size, size, MPI_BYTE, 0, 0, comms[thread], &requests[i]);
		}
		MPI_Waitall(depth, requests, statuses);
	}
	answer(thread);
}

/* Each message of a window has its own buffer on both sides, and each window is answered. */
static void send_windows(long n, int thread)
{
	MPI_Request requests[MAX_DEPTH];
	MPI_Status statuses[MAX_DEPTH];
	size_t first = (size_t)thread * depth * size;
	for (; n > 0; n--) {
		for (size_t i = 0, at = first; i < (size_t)depth; i++, at += size) {
			if (rank == 0)
				MPI_Isend(source + at, size, MPI_BYTE, 1, 0, comms[thread], &requests[i]);
			else
				MPI_Irecv(sink + at, size, MPI_BYTE, 0, 0, comms[thread], &requests[i]);
		}
		MPI_Waitall(depth, requests, statuses);
		answer(thread);
	}
}

/* The receiver posts depth receives of 8 bytes, and then has them matched in reverse. */
static void deep_matches(long n, int thread)
{
	MPI_Request *requests = malloc(depth * sizeof *requests);
	MPI_Status *statuses = malloc(depth * sizeof *statuses);
	require(requests != NULL && statuses != NULL, "out of memory");
	for (; n > 0; n--) {
		if (rank == 0) {
			MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, comms[thread], MPI_STATUS_IGNORE);
			for (int i = depth - 1; i >= 0; i--)
				MPI_Isend(source + 8 * i, 8, MPI_BYTE, 1, i, comms[thread], &requests[i]);
		} else {
			for (int i = 0; i < depth; i++)
				MPI_Irecv(sink + 8 * i, 8, MPI_BYTE, 0, i, comms[thread], &requests[i]);
			MPI_Send(NULL, 0, MPI_BYTE, 0, 0, comms[thread]);
		}
		MPI_Waitall(depth, requests, statuses);
	}
	free(requests);
	free(statuses);
}

static void allreduces(long n, int thread)
{
	while (n-- > 0)
		MPI_Allreduce(source, sink, size / 8, MPI_DOUBLE, MPI_SUM, comms[thread]);
}

static void broadcasts(long n, int thread)
{
	for (long turn = 0; turn < 2 * n; turn++)
		MPI_Bcast(turn % 2 == rank ? source : sink, size, MPI_BYTE, turn % 2, comms[thread]);
}

static void barriers(long n, int thread)
{
	while (n-- > 0)
		MPI_Barrier(comms[thread]);
}

static _Atomic uint64_t *lines[2];

static void line_pingpong(long n, int thread)
{
	(void)thread;
	while (n-- > 0) {
		uint64_t want = ++count;
		for (int turn = 0; turn < 2; turn++) {
			if (turn == rank)
				atomic_store_explicit(lines[!rank], want, memory_order_release);
			else
				while (atomic_load_explicit(lines[rank], memory_order_acquire) != want)
					;
		}
	}
}
