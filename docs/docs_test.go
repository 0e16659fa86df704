// Package docs_test holds the manual to the code.
package docs_test

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	. "github.com/doorbell/doorbell/internal/testjob"
)

// prelude is what a fragment may use without declaring it.
const prelude = `package manual

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/queue"
	"github.com/doorbell/doorbell/tag"
)

var (
	ctx      context.Context
	err      error
	job      *doorbell.Job
	server   *doorbell.Server
	w        *doorbell.Worker
	endpoint doorbell.Endpoint
	world    *coll.Group
	tags     *tag.Context
	to       tag.Envelope
	status   tag.Status
	messages *am.Shared
	m        *am.Message
	request  *events.SharedRequest
	sync     *dma.Sync
	mutex    *dma.Mutex
	region   *dma.Region
	remote   *dma.Remote

	win, counters                                *dma.Window
	data, buf, header, head, body                []byte
	blocks                                       [][]byte
	sums, values, matrix, load, worst            []float64
	rank, offset, index, x, rows, columns, width int
	mask                                         uint64

	lookUp  func(doorbell.Endpoint, []byte, []byte) []byte
	store   func([]byte, error) error
	compute func(context.Context, *coll.Group) error
)
`

var (
	files    = token.NewFileSet()
	packages = sync.OnceValue(func() types.Importer {
		exports := map[string]string{}
		list := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", "..", "../hal/...", "../hwprobe/...")
		for line := range strings.Lines(string(Must(list.Output()))) {
			path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
			exports[path] = file
		}
		return importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	})
)

// compile type-checks a whole file, some imports, or statements. It returns the position of the file's end, for types.Eval.
// Only a whole file has to use what it declares.
func compile(page string, line int, block string) (*types.Package, token.Pos, error) {
	source, whole := fmt.Sprintf("//line %s:%d\n%s", page, line, block), regexp.MustCompile(`(?m)^package `).MatchString(block)
	if strings.HasPrefix(block, "import ") {
		source = "package manual\n" + source
	} else if !whole {
		source = prelude + "func _() error {\n" + source + "\nreturn nil\n}"
	}
	file, err := parser.ParseFile(files, "prelude", source, 0)
	if err != nil {
		return nil, 0, err
	}
	config := types.Config{Importer: packages(), Error: func(e error) {
		if whole || !strings.Contains(e.Error(), "and not used") {
			err = errors.Join(err, e)
		}
	}}
	pkg, _ := config.Check("manual", files, []*ast.File{file}, nil) // Error has had them all
	return pkg, file.End() - 1, err
}

func TestGoBlocksCompile(t *testing.T) {
	blocks := 0
	for _, page := range append(Must(filepath.Glob("*.md")), "../README.md") {
		text := string(Must(os.ReadFile(page)))
		for _, at := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatchIndex(text, -1) {
			block := text[at[2]:at[3]]
			if page == "backends.md" && strings.HasPrefix(block, "// File ") {
				continue // TestABackendInAnotherModuleByTheManual builds and runs these
			}
			blocks++
			if _, _, err := compile(page, 1+strings.Count(text[:at[2]], "\n"), block); err != nil {
				t.Error(err)
			}
		}
	}
	if blocks < 20 {
		t.Errorf("only %d blocks were found", blocks)
	}
}

func TestWrongBlocksDoNot(t *testing.T) {
	for block, want := range map[string]string{
		"err = win.Poke(ctx)":             "page.md:7: win.Poke undefined",
		"err = win.Put(ctx, 1, data)":     "not enough arguments",
		"err = job.Barrier(data)":         "cannot use data",
		"old := win.FetchAdd(ctx, 1,0,1)": "assignment mismatch",
		"for {":                           "expected '}'",
		`import _ "example.com/none"`:     "could not import",
		"package main\nimport \"fmt\"":    "not used",
	} {
		if _, _, err := compile("page.md", 7, block); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v", block, err)
		}
	}
}

func TestOurNamesInThePortingTablesExist(t *testing.T) {
	pkg, end, err := compile("", 1, "")
	OK(err)
	foreign, ours := regexp.MustCompile(`^(?i:MPI|UC[PS]|PAMI|ARMCI)_`), 0
	for _, span := range regexp.MustCompile("`([^`\n]+)`").FindAllStringSubmatch(string(Must(os.ReadFile("porting.md"))), -1) {
		if foreign.MatchString(span[1]) {
			continue
		}
		ours++
		if _, err := types.Eval(files, pkg, end, span[1]); err != nil {
			t.Errorf("%s: %v", span[1], err)
		}
	}
	if _, err := types.Eval(files, pkg, end, "win.Poke"); err == nil || ours < 50 {
		t.Errorf("%d names were found, and a wrong one gives %v", ours, err)
	}
}
