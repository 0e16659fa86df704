// Package pmi speaks the two wire protocols of the Process Management Interface, by which
// MPICH's mpiexec and Slurm's srun let the processes that they start share values.
//
// A message of PMI-1 is a line of key=value pairs with spaces between them. One of PMI-2 is
// its length in six characters, then pairs that each end in a semicolon.
package pmi

import (
	"bufio"
	"cmp"
	"encoding/base64"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/doorbell/doorbell/hal"
)

const (
	// maxMessage bounds what a launcher may send, and maxPieces a broadcast.
	maxMessage = 64 << 10
	maxPieces  = 4096

	// piece is the longest value that is put. PMI-2 has no way to ask for the launcher's limit.
	piece = 64
)

// Client is one process's connection to its launcher.
type Client struct {
	Rank, Size int

	conn    io.ReadWriter
	in      *bufio.Reader
	version int
	space   string // the name of the job's keys
	longest int    // value
}

// Attach introduces a process of PMI-1 that has dialled its launcher, and learns its rank and size.
func (c *Client) Attach(id int) error {
	if _, err := c.call("initack", "initack", "pmiid", strconv.Itoa(id)); err != nil {
		return err
	}
	for range 3 { // the size, the rank, and whether to debug
		said, err := c.receive("set")
		if err != nil {
			return err
		}
		size, _ := strconv.Atoi(said["size"]) // each is in one of the messages
		rank, _ := strconv.Atoi(said["rank"])
		c.Size, c.Rank = cmp.Or(size, c.Size), cmp.Or(rank, c.Rank)
	}
	return nil
}

// New returns a client that has said nothing yet.
func New(conn io.ReadWriter) *Client {
	return &Client{conn: conn, in: bufio.NewReaderSize(conn, maxMessage), version: 1, longest: piece}
}

// Init begins with PMI-2 if the launcher has given a job's id, and otherwise with PMI-1.
func (c *Client) Init(job string) error {
	if job != "" {
		if _, err := c.call("init", "response_to_init", "pmi_version", "2", "pmi_subversion", "0"); err != nil {
			return err
		}
		c.version, c.space = 2, job
		_, err := c.call("fullinit", "fullinit-response", "pmijobid", job, "pmirank", strconv.Itoa(c.Rank), "threaded", "FALSE")
		return err
	}
	if _, err := c.call("init", "response_to_init", "pmi_version", "1", "pmi_subversion", "1"); err != nil {
		return err
	}
	said, err := c.call("get_maxes", "maxes")
	if err != nil {
		return err
	}
	limit, _ := strconv.Atoi(said["vallen_max"]) // which counts a terminating zero
	if c.longest = min(piece, limit-1); c.longest < 4 {
		return fmt.Errorf("%w: the launcher's limit on values is %q", hal.ErrProtocol, said["vallen_max"])
	}
	said, err = c.call("get_my_kvsname", "my_kvsname")
	c.space = said["kvsname"]
	return err
}

// Broadcast returns rank 0's value on every rank. All call it, once. The value goes as text,
// in pieces, and a full stop ends the last.
func (c *Client) Broadcast(value []byte) ([]byte, error) {
	key, text := func(i int) string { return fmt.Sprint("doorbell-", i) }, ""
	if c.Rank == 0 {
		text = base64.RawURLEncoding.EncodeToString(value) + "."
	}
	for i := 0; i*c.longest < len(text); i++ {
		if err := c.put(key(i), text[i*c.longest:min(len(text), (i+1)*c.longest)]); err != nil {
			return nil, err
		}
	}
	if err := c.fence(); err != nil {
		return nil, err
	}
	for i := 0; !strings.HasSuffix(text, ".") && i < maxPieces; i++ {
		part, err := c.get(key(i))
		if err != nil {
			return nil, err
		}
		text += part
	}
	value, err := base64.RawURLEncoding.DecodeString(strings.TrimSuffix(text, "."))
	if err != nil {
		return nil, fmt.Errorf("%w: the launcher has changed a value: %w", hal.ErrProtocol, err)
	}
	return value, nil
}

func (c *Client) put(key, value string) (err error) {
	if c.version == 2 {
		_, err = c.call("kvs-put", "kvs-put-response", "key", key, "value", value)
	} else {
		_, err = c.call("put", "put_result", "kvsname", c.space, "key", key, "value", value)
	}
	return err
}

func (c *Client) fence() (err error) {
	if c.version == 2 {
		_, err = c.call("kvs-fence", "kvs-fence-response")
	} else {
		_, err = c.call("barrier_in", "barrier_out")
	}
	return err
}

func (c *Client) get(key string) (value string, err error) {
	var said map[string]string
	if c.version == 2 {
		said, err = c.call("kvs-get", "kvs-get-response", "jobid", c.space, "srcid", "0", "key", key)
	} else {
		said, err = c.call("get", "get_result", "kvsname", c.space, "key", key)
	}
	if err == nil && said["value"] == "" {
		err = fmt.Errorf("%w: the launcher has no value for %s", hal.ErrProtocol, key)
	}
	return said["value"], err
}

// Finalize tells the launcher that this process may end.
func (c *Client) Finalize() error {
	_, err := c.call("finalize", map[int]string{1: "finalize_ack", 2: "finalize-response"}[c.version])
	return err
}

// call sends a command with its keys and values, and returns the answer's.
func (c *Client) call(command, answer string, pairs ...string) (map[string]string, error) {
	fields := []string{"cmd=" + command}
	for i := 0; i < len(pairs); i += 2 {
		fields = append(fields, pairs[i]+"="+pairs[i+1])
	}
	message := strings.Join(fields, " ") + "\n"
	if c.version == 2 {
		message = strings.Join(fields, ";") + ";"
		message = fmt.Sprintf("%-6d%s", len(message), message)
	}
	if _, err := io.WriteString(c.conn, message); err != nil {
		return nil, fmt.Errorf("%s: %w", command, err)
	}
	return c.receive(answer)
}

func (c *Client) receive(answer string) (map[string]string, error) {
	message, separator, err := c.read()
	if err != nil {
		return nil, fmt.Errorf("waiting for %s: %w", answer, err)
	}
	said := make(map[string]string)
	for field := range strings.SplitSeq(message, separator) {
		key, value, _ := strings.Cut(strings.TrimSpace(field), "=")
		said[key] = value
	}
	if said["cmd"] != answer || cmp.Or(said["rc"], "0") != "0" {
		return nil, fmt.Errorf("%w: in place of %s, the launcher says %.200q", hal.ErrProtocol, answer, message)
	}
	return said, nil
}

func (c *Client) read() (message, separator string, err error) {
	if c.version == 1 {
		line, err := c.in.ReadSlice('\n')
		return string(line), " ", err
	}
	body := make([]byte, 6)
	if _, err := io.ReadFull(c.in, body); err != nil {
		return "", "", err
	}
	n, err := strconv.Atoi(strings.TrimSpace(string(body)))
	if err != nil || n < 0 || n > maxMessage {
		return "", "", fmt.Errorf("%w: a message of the length %q", hal.ErrProtocol, body)
	}
	body = make([]byte, n)
	_, err = io.ReadFull(c.in, body)
	return string(body), ";", err
}
