package examples

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/doorbell/doorbell/internal/testproc"
)

// heat is the example's plate in one piece.
func heat() string {
	var old, next [62][64]float64
	for x := range 64 {
		old[0][x], next[0][x] = 100, 100
	}
	var sum float64
	for range 500 {
		sum = 0
		for y := 1; y <= 60; y++ {
			for x := 1; x < 63; x++ {
				next[y][x] = (old[y][x-1] + old[y][x+1] + old[y-1][x] + old[y+1][x]) / 4
				sum += next[y][x]
			}
		}
		old = next
	}
	return fmt.Sprintf("mean temperature %.6f\n", sum/(60*64))
}

func matmul() string {
	squares := 0
	for i := range 192 {
		for j := range 192 {
			c := 0
			for k := range 192 {
				c += (i + 2*k) % 7 * ((3*k + j) % 5)
			}
			squares += c * c
		}
	}
	return fmt.Sprintf("the squares of the product sum to %d\n", squares)
}

func TestAgainstPlainLoops(t *testing.T) {
	bin := testproc.Build(t, "cmd/doorbell-run", "examples/heat", "examples/matmul")
	for example, want := range map[string]string{"heat": heat(), "matmul": matmul()} {
		for _, job := range [][2]string{{"1", "shm"}, {"4", "shm"}, {"10", "shm"}, {"3", "tcp"}} {
			cmd := exec.Command(bin+"/doorbell-run", "-n", job[0], bin+"/"+example)
			cmd.Env = append(os.Environ(), "DOORBELL_BACKEND="+job[1])
			if out, err := cmd.CombinedOutput(); err != nil || string(out) != want {
				t.Errorf("%s on %s ranks over %s: %v\n%swant %s", example, job[0], job[1], err, out, want)
			}
		}
	}
}
