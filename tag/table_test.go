package tag

import "testing"

// The search for a key passes only the others in its bucket, so those must stay few.
func TestBucketsStayShort(t *testing.T) {
	const n = 100_000
	for name, keyOf := range map[string]func(i uint64) key{
		"low bits of the tag":  func(i uint64) key { return key{i, 1} },
		"high bits of the tag": func(i uint64) key { return key{i << 47, 1} },
		"every thousandth tag": func(i uint64) key { return key{i * 1000, 1} },
		"tags of each source":  func(i uint64) key { return key{i / 100, i % 100 << 12} },
		"sources":              func(i uint64) key { return key{0, i << 12} },
		"contexts":             func(i uint64) key { return key{0, i << 32} },
	} {
		var all table
		for i := range uint64(n) {
			all.add(&node{key: keyOf(i), serial: i})
		}
		passed := 0
		for i := range uint64(n) {
			for e := all.bucket(keyOf(i)).front; e.serial != i; e = e.next {
				passed++
			}
		}
		if passed > n {
			t.Errorf("%s: %d searches passed %d other entries", name, n, passed)
		}
	}
}
