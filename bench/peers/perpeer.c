// An MPI's side of `bench -memory`: each rank exchanges small messages with each other rank
// in turn, and prints its share of memory after the first and after the last.
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>

enum { MESSAGES = 100 };

static double resident(void) {
	double kib = 0;
	char line[256];
	MPI_Barrier(MPI_COMM_WORLD);
	malloc_trim(0);
	FILE *file = fopen("/proc/self/smaps_rollup", "r");
	while (file && fgets(line, sizeof line, file)) sscanf(line, "Pss: %lf", &kib);
	if (file) fclose(file);
	MPI_Barrier(MPI_COMM_WORLD);
	return kib;
}

int main(int argc, char **argv) {
	int n, me;
	char word[8] = {0};
	double before = 0;
	MPI_Init(&argc, &argv);
	MPI_Comm_size(MPI_COMM_WORLD, &n);
	MPI_Comm_rank(MPI_COMM_WORLD, &me);
	for (int step = 1; step < n; step++) {
		if (step == 2) before = resident();
		for (int i = 0; i < MESSAGES; i++) MPI_Send(word, 8, MPI_BYTE, (me + step) % n, 0, MPI_COMM_WORLD);
		for (int i = 0; i < MESSAGES; i++) MPI_Recv(word, 8, MPI_BYTE, (me + n - step) % n, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	}
	double after = resident();
	printf("{\"value\": %f, \"unit\": \"before\"}\n{\"value\": %f, \"unit\": \"after\"}\n", before, after);
	return MPI_Finalize();
}
