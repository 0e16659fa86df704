package hwprobe

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/mitchellh/go-wordwrap"
	"golang.org/x/term"
)

// screen writes text for people. Only on a terminal does it fold lines, colour words or move the cursor.
type screen struct {
	out    io.Writer
	width  int // 0 if it is no terminal
	moves  bool
	colour bool
	err    error // the first
}

func screenOf(out io.Writer) *screen {
	s := &screen{out: out}
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		if s.width, _, _ = term.GetSize(int(file.Fd())); s.width <= 0 {
			s.width = 80
		}
		s.moves = os.Getenv("TERM") != "dumb"
		s.colour = s.moves && os.Getenv("NO_COLOR") == ""
	}
	return s
}

// printf takes text that is safe already.
func (s *screen) printf(format string, args ...any) {
	if s.err == nil {
		_, s.err = fmt.Fprintf(s.out, format, args...)
	}
}

const green, red, yellow = 32, 31, 33

var colours = map[string]int{"yes": green, "ok": green, "active": green, "no:": red, "FAIL": red, "error:": red, "down": red, "warning:": yellow}

// paint colours the first word, if it is a verdict.
func (s *screen) paint(text string) string {
	if word, _, _ := strings.Cut(text, " "); s.colour && colours[word] != 0 {
		return fmt.Sprintf("\x1b[%dm%s\x1b[0m%s", colours[word], word, text[len(word):])
	}
	return text
}

// fold breaks text that starts in that column, and indents the lines after the first by hang.
func (s *screen) fold(text string, column, hang int) string {
	if s.width-column < 16 {
		return text
	}
	return strings.ReplaceAll(wordwrap.WrapString(text, uint(s.width-column)), "\n", "\n"+strings.Repeat(" ", hang))
}

// say writes a line of any text, after a label of ours.
func (s *screen) say(label, text string) {
	s.printf("%s%s\n", s.paint(label), s.fold(printable(text), len(label), len(label)))
}

// record writes a line of fields that are safe already, but for the empty ones. It folds
// only between fields, and keeps the column of the first one clear.
func (s *screen) record(fields []string) {
	var text strings.Builder
	text.WriteString(fields[0])
	hang := len(fields[0])
	column := hang
	for _, field := range fields[1:] {
		if field == "" {
			continue
		}
		if s.width > 0 && column > hang && column+1+len(field) > s.width {
			text.WriteString("\n" + strings.Repeat(" ", hang))
			column = hang
		}
		text.WriteString(" " + field)
		column += 1 + len(field)
	}
	s.printf("%s\n", &text)
}

// table aligns rows of any text. A row's last cell may be as long as it likes.
func (s *screen) table(rows [][]string) {
	var widths []int
	for _, row := range rows {
		for i := range row {
			if row[i] = printable(row[i]); i == len(widths) {
				widths = append(widths, 0)
			}
			if i < len(row)-1 {
				widths[i] = max(widths[i], utf8.RuneCountInString(row[i])+2)
			}
		}
	}
	var text strings.Builder
	for _, row := range rows {
		column := 0
		for i, cell := range row[:len(row)-1] {
			text.WriteString(s.paint(cell) + strings.Repeat(" ", widths[i]-utf8.RuneCountInString(cell)))
			column += widths[i]
		}
		text.WriteString(s.paint(s.fold(row[len(row)-1], column, column)) + "\n")
	}
	s.printf("%s", &text)
}

// printable keeps text from outside from acting on a terminal or breaking a line.
func printable(s string) string {
	var text strings.Builder
	s = strings.ReplaceAll(s, "\n", "; ")
	for i, r := range s {
		if r == utf8.RuneError && !strings.HasPrefix(s[i:], string(r)) { // or two names would be one
			fmt.Fprintf(&text, `\x%02x`, s[i])
		} else if unicode.IsPrint(r) {
			text.WriteRune(r)
		} else {
			text.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return text.String()
}

// printJSON writes one line. It also escapes what JSON allows but a terminal acts on.
func printJSON(w io.Writer, v any) error {
	encoded, err := json.Marshal(v)
	if err != nil {
		return err
	}
	var line bytes.Buffer
	for _, r := range string(encoded) {
		if unicode.IsPrint(r) {
			line.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&line, `\u%04x`, unit)
		}
	}
	_, err = fmt.Fprintln(w, &line)
	return err
}

// known returns nil for the zero value, which is then null in JSON.
func known[T comparable](v T) *T {
	var zero T
	if v == zero {
		return nil
	}
	return &v
}

// text formats a value, or returns "" if it is unknown.
func text[T any](format string, v *T) string {
	if v == nil {
		return ""
	}
	return fmt.Sprintf(format, *v)
}

// joined leaves out the parts that are unknown.
func joined(between string, parts ...string) string {
	var there []string
	for _, part := range parts {
		if part != "" {
			there = append(there, part)
		}
	}
	return strings.Join(there, between)
}
