/*
 * Runs each collective in MPI on fixed inputs, for a test to hold doorbell's results
 * against. Rank R writes one line for each to FOLDER/R: a name, then the values.
 *
 * Usage: collectives FOLDER COUNT ROOT
 */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *out;

static void print(const char *name, const int64_t *values, int n)
{
	fputs(name, out);
	for (int i = 0; i < n; i++)
		fprintf(out, " %" PRId64, values[i]);
	fputc('\n', out);
}

int main(int argc, char **argv)
{
	int rank, size;
	char path[4096];
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	if (argc != 4)
		MPI_Abort(MPI_COMM_WORLD, 2);
	int n = atoi(argv[2]), root = atoi(argv[3]), all = n * size;
	snprintf(path, sizeof path, "%s/%d", argv[1], rank);
	int64_t *src = calloc(all, sizeof *src), *dst = calloc(all, sizeof *dst);
	double *reals = calloc(all, sizeof *reals);
	if ((out = fopen(path, "w")) == NULL || src == NULL || dst == NULL || reals == NULL)
		MPI_Abort(MPI_COMM_WORLD, 1);
	for (int i = 0; i < all; i++)
		src[i] = (rank * 7 + i * (rank + 3)) % 11 - 4;

	memcpy(dst, src, all * sizeof *dst);
	MPI_Bcast(dst, all, MPI_INT64_T, root, MPI_COMM_WORLD);
	print("broadcast", dst, all);
	MPI_Scatter(src, n, MPI_INT64_T, dst, n, MPI_INT64_T, root, MPI_COMM_WORLD);
	print("scatter", dst, n);
	MPI_Gather(src, n, MPI_INT64_T, dst, n, MPI_INT64_T, root, MPI_COMM_WORLD);
	print("gather", dst, rank == root ? all : 0);
	MPI_Allgather(src, n, MPI_INT64_T, dst, n, MPI_INT64_T, MPI_COMM_WORLD);
	print("allgather", dst, all);
	MPI_Alltoall(src, n, MPI_INT64_T, dst, n, MPI_INT64_T, MPI_COMM_WORLD);
	print("alltoall", dst, all);

	const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
	for (size_t op = 0; op < sizeof ops / sizeof *ops; op++) {
		MPI_Reduce(src, dst, all, MPI_INT64_T, ops[op], root, MPI_COMM_WORLD);
		print("reduce", dst, rank == root ? all : 0);
		MPI_Allreduce(src, dst, all, MPI_INT64_T, ops[op], MPI_COMM_WORLD);
		print("allreduce", dst, all);
		MPI_Reduce_scatter_block(src, dst, n, MPI_INT64_T, ops[op], MPI_COMM_WORLD);
		print("reduce-scatter", dst, n);
	}

	/* Sums of quarters are exact in any order, so their bits can be compared. */
	for (int i = 0; i < all; i++)
		reals[i] = src[i] / 4.0;
	MPI_Allreduce(MPI_IN_PLACE, reals, all, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
	memcpy(dst, reals, all * sizeof *dst);
	print("doubles", dst, all);

	MPI_Comm half;
	MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank / 3, &half);
	MPI_Comm_size(half, &size);
	MPI_Allgather(&(int64_t){rank}, 1, MPI_INT64_T, dst, 1, MPI_INT64_T, half);
	print("split", dst, size);

	MPI_Finalize();
	return fclose(out) != 0;
}
