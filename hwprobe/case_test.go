package hwprobe

import "testing"

// A case has a size within the limit, and the name that is printed for it means the same case.
func FuzzCase(f *testing.F) {
	for _, text := range []string{"put-bw/64k", "Put-Rate / 8 B", "barrier", "put-bw/1.5MiB", "put-bw/2G", "put-bw/8..1M", "put-bw/8-1M"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		cases, _ := parseCases(text, nil)
		for _, c := range cases {
			if again, err := parseCases(c.String(), nil); len(again) != 1 || again[0] != c || c.size < 0 || c.size > maxSize {
				t.Errorf("it gives %v, and that gives %v and %v", c, again, err)
			}
		}
	})
}
