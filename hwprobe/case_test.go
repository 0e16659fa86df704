package hwprobe

import "testing"

// A case has a size within the limit, and the name that is printed for it means the same case.
func FuzzCase(f *testing.F) {
	for _, text := range []string{"put-bw/64k", "Put-Rate / 8 B", "barrier", "put-bw/1.5MiB", "put-bw/2G"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c, err := parseCase(text)
		if err != nil {
			return
		}
		if again, err := parseCase(c.String()); err != nil || again != c || c.size < 0 || c.size > maxBenchSize {
			t.Errorf("it gives %v, and that gives %v", c, err)
		}
	})
}
