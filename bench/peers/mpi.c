/*
 * The cases of `hwprobe bench`, in MPI, with the same buffers and the same way of
 * timing. It prints one JSON object for each case on its command line.
 *
 * Usage: mpi THREADS SECONDS OFFSET PERCENTILE CASE...
 *
 * PERCENTILE is 0 for the median of the batches. Any other is taken of single rounds.
 * Collectives use all ranks. In the other cases, those after the first two sleep.
 *
 * THREADS is 0 for MPI_THREAD_SINGLE. Any other number asks for
 * MPI_THREAD_MULTIPLE, and runs the rate and bandwidth cases on that many threads.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "loops.h"

enum { BATCHES = 9, MAX_SAMPLES = 1 << 20 };

static int ranks;
static double percentile;
static MPI_Comm pair; /* the first two ranks */

/* Where a case leaves its data, and on which rank. */
enum result { NOWHERE, WINDOW_1, SINK_0, SINK_1, FIRST_OF_SINK_1, SUMS, SHAPE_1, SHAPE_0, TOTALS_1 };

static const struct kind {
	const char *name, *unit;
	void (*loop)(long n, int thread);
	bool streams; /* it has a depth, and may have threads */
	int trips;    /* operations timed for each that it starts */
	enum result result;
} kinds[] = {
	{"put-rate", "Mop/s", puts_, true, 1, WINDOW_1},
	{"put-bw", "GB/s", puts_, true, 1, WINDOW_1},
	{"put-lat", "ns", puts_, false, 1, WINDOW_1},
	{"get-rate", "Mop/s", gets_, true, 1, SINK_0},
	{"get-bw", "GB/s", gets_, true, 1, SINK_0},
	{"get-lat", "ns", gets_, false, 1, SINK_0},
	{"fadd-lat", "ns", fetch_adds, false, 1, NOWHERE},
	{"acc-bw", "GB/s", accumulates, false, 1, TOTALS_1},
	{"acc-float32-bw", "GB/s", accumulates, false, 1, TOTALS_1},
	{"acc-int32-bw", "GB/s", accumulates, false, 1, TOTALS_1},
	{"acc-int64-bw", "GB/s", accumulates, false, 1, TOTALS_1},
	{"acc-complex64-bw", "GB/s", accumulates, false, 1, TOTALS_1},
	{"acc-complex128-bw", "GB/s", accumulates, false, 1, TOTALS_1},
	{"strided-bw", "GB/s", shaped_puts, false, 1, SHAPE_1},
	{"strided3-bw", "GB/s", shaped_puts, false, 1, SHAPE_1},
	{"strided8-bw", "GB/s", shaped_puts, false, 1, SHAPE_1},
	{"vector-bw", "GB/s", shaped_puts, false, 1, SHAPE_1},
	{"strided-get-bw", "GB/s", shaped_gets, false, 1, SHAPE_0},
	{"strided-acc-bw", "GB/s", accumulates, false, 1, TOTALS_1},
	{"event-lat", "ns", put_pingpong, false, 2, WINDOW_1},
	{"queue-lat", "ns", send_pingpong, false, 2, SINK_1},
	{"queue-rate", "Mop/s", send_stream, true, 1, FIRST_OF_SINK_1},
	{"queue-bw", "GB/s", send_stream, true, 1, FIRST_OF_SINK_1},
	{"am-lat", "ns", send_pingpong, false, 2, SINK_1},
	{"am-rate", "Mop/s", send_stream, true, 1, FIRST_OF_SINK_1},
	{"tag-lat", "ns", send_pingpong, false, 2, SINK_1},
	{"tag-rate", "Mop/s", send_windows, true, 1, SINK_1},
	{"tag-bw", "GB/s", send_windows, true, 1, SINK_1},
	{"tag-deep", "Mop/s", deep_matches, false, 1, SINK_1},
	{"barrier", "ns", barriers, false, 1, NOWHERE},
	{"allreduce", "ns", allreduces, false, 1, SUMS},
	{"broadcast", "ns", broadcasts, false, 2, SINK_1},
	{"line-lat", "ns", line_pingpong, false, 2, NOWHERE},
};

struct share {
	const struct kind *kind;
	long n;
	int thread;
};

static void *run_share(void *arg)
{
	const struct share *s = arg;
	s->kind->loop(s->n, s->thread);
	return NULL;
}

/* Runs n rounds on each of width threads, and returns the seconds that it took. */
static double batch(const struct kind *kind, long n, int width)
{
	pthread_t ids[MAX_THREADS];
	struct share shares[MAX_THREADS];
	double start = MPI_Wtime();
	for (int t = 1; t < width; t++) {
		shares[t] = (struct share){kind, n, t};
		require(pthread_create(&ids[t], NULL, run_share, &shares[t]) == 0, "cannot start a thread");
	}
	kind->loop(n, 0);
	for (int t = 1; t < width; t++)
		pthread_join(ids[t], NULL);
	return MPI_Wtime() - start;
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Times each of n rounds, with one reading of the clock between two. */
static double singly(const struct kind *kind, long n)
{
	double *samples = malloc(n * sizeof *samples);
	struct timespec last, now;
	require(samples != NULL, "out of memory");
	memset(samples, 1, n * sizeof *samples);
	clock_gettime(CLOCK_MONOTONIC, &last);
	for (long i = 0; i < n; i++, last = now) {
		kind->loop(1, 0);
		clock_gettime(CLOCK_MONOTONIC, &now);
		samples[i] = (now.tv_sec - last.tv_sec) * 1e9 + (now.tv_nsec - last.tv_nsec);
	}
	qsort(samples, n, sizeof *samples, ascending);
	double ns = samples[(long)(n * percentile / 100)];
	free(samples);
	return ns;
}

/* Returns the nanoseconds of one round. */
static double measure(const struct kind *kind, int width, double seconds)
{
	double timings[BATCHES], goal = seconds / BATCHES;
	int taken = 0;
	long n = 1, rounds = 1;
	for (bool first = true;; first = false) {
		if (taken == BATCHES)
			n = 0;
		MPI_Bcast(&n, 1, MPI_LONG, 0, comms[0]);
		if (n == 0)
			break;
		double wall = batch(kind, rounds = n, width);
		if (first || rank != 0)
			continue;
		if (taken > 0 || wall >= goal * 2 / 3)
			timings[taken++] = wall * 1e9 / n;
		else
			n = 1 + (long)(n * (goal / wall < 16 ? goal / wall : 16));
	}
	if (percentile > 0 && kind->loop != line_pingpong)
		return singly(kind, rounds * BATCHES < MAX_SAMPLES ? rounds * BATCHES : MAX_SAMPLES);
	qsort(timings, taken, sizeof *timings, ascending);
	return taken > 0 ? timings[BATCHES / 2] : 0;
}

static unsigned char *heap(size_t bytes)
{
	void *p = NULL;
	require(posix_memalign(&p, 4096, bytes + offset + 1) == 0, "out of memory");
	return (unsigned char *)memset(p, 0, bytes + offset + 1) + offset;
}

/* Sets shape to the blocks of a strided or vector case, in units of element, and returns the bytes that they span. */
static size_t make_shape(const char *name, int unit)
{
	static const int one[] = {BLOCKS, 0}, three[] = {16, 8, 8, 0}, eight[] = {4, 4, 2, 2, 2, 2, 2, 2, 0};
	MPI_Aint stride = 2 * size, places[BLOCKS], low, extent;
	int block = size / unit;
	shape = element;
	if (name[0] == 'v') {
		for (int i = 0; i < BLOCKS; i++)
			places[i] = (3 * i + i % 7 % 2) * size;
		MPI_Type_create_hindexed_block(BLOCKS, block, places, element, &shape);
	} else {
		for (const int *counts = name[7] == '3' ? three : name[7] == '8' ? eight : one; *counts; counts++, block = 1) {
			MPI_Type_create_hvector(*counts, block, stride, shape, &shape);
			stride = *counts * stride + size;
		}
	}
	MPI_Type_commit(&shape);
	MPI_Type_get_extent(shape, &low, &extent);
	shape_count = 1;
	return extent;
}

/* Sets element to the type that an accumulate's name says, and returns one of them that holds 1. */
static const void *choose_element(const char *name)
{
	static const int64_t integer = 1; /* its first half too, on a little-endian machine */
	static const float single[2] = {1};
	static const double wide[2] = {1};
	element = strstr(name, "int32") ? MPI_INT32_T : strstr(name, "int64") ? MPI_INT64_T : strstr(name, "float32") ? MPI_FLOAT :
		strstr(name, "complex64") ? MPI_C_FLOAT_COMPLEX : strstr(name, "complex128") ? MPI_C_DOUBLE_COMPLEX : MPI_DOUBLE;
	return strstr(name, "-int") ? (const void *)&integer : strstr(name, "32") || strstr(name, "64") ? (const void *)single : wide;
}

/* Checks what a strided or vector case, or an accumulate, has left in rank 1's window. */
static void check_shape(enum result result, size_t bytes, int unit)
{
	if (result == TOTALS_1) {
		unsigned char total[16] = {0};
		while (count-- > 0)
			MPI_Reduce_local(source, total, 1, element, MPI_SUM);
		for (size_t at = 0; at < bytes; at += unit)
			memcpy(source + at, total, unit);
	}
	MPI_Pack(window, shape_count, shape, sink, bytes, &(int){0}, MPI_COMM_SELF);
	require(memcmp(sink, source, bytes) == 0, "the window is wrong");
}

static bool is_collective(const char *name)
{
	return strstr(name, "barrier") || strstr(name, "allreduce") || strstr(name, "broadcast");
}

static void run(const char *name, double seconds)
{
	const struct kind *kind = NULL;
	size_t length = strcspn(name, "/");
	for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
		if (strlen(kinds[i].name) == length && strncmp(kinds[i].name, name, length) == 0)
			kind = &kinds[i];
	require(kind != NULL, "unknown case");
	bool collective = is_collective(name);
	if (!collective && rank > 1)
		return;
	comms[0] = collective ? MPI_COMM_WORLD : pair;
	size = name[length] ? strtoul(name + length + 1, NULL, 10) : 8;
	require(size > 0 || kind->loop != put_pingpong, "the size must be above zero");
	size_t fit = (64 << 20) / (size > 0 ? size : 1);
	depth = !kind->streams || fit < 1 ? 1 : fit < MAX_DEPTH ? (int)fit : MAX_DEPTH;
	if (kind->loop == deep_matches)
		depth = size, size = 8;
	int width = kind->streams && threads > 1 ? threads : 1;
	bool shaped = kind->result >= SHAPE_1, blocks = shaped && name[0] != 'a';
	if (blocks)
		depth = BLOCKS;
	size_t bytes = size * depth * width, span = bytes;
	element = MPI_BYTE;
	const void *one = kind->result == TOTALS_1 ? choose_element(kind->name) : NULL;
	int unit;
	MPI_Type_size(element, &unit);
	shape = element;
	shape_count = element_count = bytes / unit;
	if (blocks)
		span = make_shape(name, unit);

	bool one_sided = shaped || kind->result == WINDOW_1 || kind->result == SINK_0 || kind->loop == fetch_adds || kind->loop == line_pingpong;
	MPI_Info info;
	MPI_Info_create(&info);
	MPI_Info_set(info, "alloc_shared_noncontig", "true");
	MPI_Info_set(info, "accumulate_ordering", "none");
	MPI_Info_set(info, "accumulate_ops", "same_op");
	MPI_Info_set(info, "acc_single_intrinsic", "true");
	if (kind->loop == line_pingpong) {
		MPI_Win_allocate_shared(4096, 1, info, comms[0], &window, &win);
		for (int r = 0; r < 2; r++)
			MPI_Win_shared_query(win, r, &(MPI_Aint){0}, &(int){0}, &lines[r]);
		seconds = seconds < 0.03 ? seconds : 0.03;
	} else if (one_sided) {
		MPI_Win_allocate((span + offset + 4095) & ~(size_t)4095, 1, info, comms[0], &window, &win);
	}
	MPI_Info_free(&info);
	if (one_sided) {
		MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
		memset(window, 0, kind->loop == line_pingpong ? 8 : span + offset);
		window += offset;
	}
	source = heap(bytes);
	sink = heap(bytes);
	for (size_t i = 0; i < bytes; i++)
		source[i] = (i * 2654435761u >> 13) | 1;
	for (size_t i = 0; kind->result == SUMS && i < bytes / 8; i++)
		memcpy(source + 8 * i, &(double){i + rank}, 8);
	for (size_t at = 0; one != NULL && at < bytes; at += unit)
		memcpy(source + at, one, unit);
	if (kind->result == SHAPE_0)
		MPI_Unpack(source, bytes, &(int){0}, window, 1, shape, MPI_COMM_SELF);
	if (kind->result == SINK_0)
		memcpy(window, source, bytes);
	count = 0;
	if (one_sided)
		MPI_Win_sync(win);
	MPI_Barrier(comms[0]);

	double ns = measure(kind, width, seconds) / (depth * width * kind->trips);

	if (one_sided)
		MPI_Win_sync(win);
	if (kind->result == WINDOW_1 && rank == 1)
		require(memcmp(window, source, bytes) == 0, "the window is wrong");
	if (shaped && rank == 1)
		check_shape(kind->result, bytes, unit);
	if (((kind->result == SINK_0 || kind->result == SHAPE_0) && rank == 0) || (kind->result == SINK_1 && rank == 1))
		require(memcmp(sink, source, bytes) == 0, "the data is wrong");
	if (kind->result == FIRST_OF_SINK_1 && rank == 1)
		require(memcmp(sink, source, size) == 0, "the data is wrong");
	for (size_t i = 0; kind->result == SUMS && i < bytes / 8; i++)
		require(memcmp(sink + 8 * i, &(double){ranks * i + ranks * (ranks - 1) / 2}, 8) == 0, "a sum is wrong");
	if (one_sided) {
		MPI_Win_unlock_all(win);
		MPI_Win_free(&win);
	}
	free(source - offset);
	free(sink - offset);
	if (rank == 0) {
		double value = kind->unit[0] == 'n' ? ns : kind->unit[0] == 'M' ? 1e3 / ns : size / ns;
		printf("{\"case\":\"%s\",\"value\":%g,\"unit\":\"%s\"}\n", name, value, kind->unit);
	}
}

/* Takes the cores that hwprobe gives to the same rank, if there are enough. The launcher must not bind. */
static void pin(int busy)
{
	cpu_set_t allowed, mine;
	require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "cannot read the affinity");
	int share = CPU_COUNT(&allowed) / busy, want = threads > 1 ? threads : 1;
	share = want < share ? want : share;
	if (share == 0 || rank >= busy)
		return;
	CPU_ZERO(&mine);
	for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed) && seen++ / share == rank)
			CPU_SET(cpu, &mine);
	require(sched_setaffinity(0, sizeof mine, &mine) == 0, "cannot set the affinity");
}

/* Exchanges a message with every other rank. */
static void connect_all(void)
{
	for (int step = 1; step < ranks; step++)
		MPI_Sendrecv_replace(&(char){0}, 1, MPI_BYTE, (rank + step) % ranks, 0, (rank + ranks - step) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* A barrier in which the ranks after the first two leave the cores alone. */
static void rest(void)
{
	MPI_Request all;
	MPI_Ibarrier(MPI_COMM_WORLD, &all);
	for (int done = 0; !done; usleep(rank > 1 ? 20000 : 100))
		MPI_Test(&all, &done, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
	if (argc < 6) {
		fputs("usage: mpi THREADS SECONDS OFFSET PERCENTILE CASE...\n", stderr);
		return 2;
	}
	threads = atoi(argv[1]);
	offset = strtoul(argv[3], NULL, 10);
	percentile = atof(argv[4]);
	int level = threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
	MPI_Init_thread(&argc, &argv, level, &provided);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	require(provided >= level && threads <= MAX_THREADS, "that many threads are not supported");
	require(ranks >= 2, "it takes two ranks or more");
	int busy = 2;
	for (int i = 5; i < argc; i++)
		busy = is_collective(argv[i]) ? ranks : busy;
	pin(busy);
	pair = MPI_COMM_WORLD;
	if (ranks > 2) {
		connect_all();
		MPI_Comm_split(MPI_COMM_WORLD, rank > 1, rank, &pair);
	}
	for (int t = 1; t < threads; t++)
		MPI_Comm_dup(pair, &comms[t]);
	for (int i = 5; i < argc; i++) {
		run(argv[i], atof(argv[2]));
		if (ranks > 2)
			rest();
	}
	MPI_Finalize();
	return 0;
}
