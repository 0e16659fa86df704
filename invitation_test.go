package doorbell

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/doorbell/doorbell/internal/control"
	"github.com/doorbell/doorbell/internal/pmi"
)

// follow returns what rank 1 makes of a value that its launcher says is rank 0's.
// Its context has ended, so it connects to none of the addresses.
func follow(value []byte) (c control.Config, err error) {
	answers := "cmd=barrier_out\ncmd=get_result value=" + base64.RawURLEncoding.EncodeToString(value) + ".\n"
	client := pmi.New(struct {
		io.Reader
		io.Writer
	}{strings.NewReader(answers), io.Discard})
	client.Rank, client.Size, c.Rank, c.Size = 1, 2, 1, 2
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	err = new(settings).share(ctx, client, &c)
	return c, err
}

// A value that is no invitation is refused, and sets nothing. One with a single address is followed
// to the letter. Of several addresses, none is taken that has not answered.
func FuzzInvitation(f *testing.F) {
	resolver := net.DefaultResolver // a look-up would outlive its context, and send the fuzzer's names out
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) { return nil, net.ErrClosed }}
	f.Cleanup(func() { net.DefaultResolver = resolver })
	for _, seed := range []string{
		`{"Token":"secret","Host":"a","Tries":["127.0.0.1"],"Port":"7000"}`,
		`{"Token":"secret","Host":"a","Tries":["localhost","::1"],"Port":"7000"}`,
		`{"Token":"secret","Tries":[],"Port":"7000"}`, `{"Token":"secret","Tries":["::1"],"Port":7000}`, `{"Tries":["::1"]} x`, `null`, ``,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, value []byte) {
		value = value[:min(len(value), 4<<10)] // it goes as one of the launcher's lines
		if token := "x" + string(value); utf8.ValidString(token) {
			sound, _ := json.Marshal(control.Invitation{Token: token, Host: "a", Tries: []string{"::1"}, Port: "7000"})
			if c, err := follow(sound); err != nil || c.Token != token || c.MasterHost != "::1" || c.MasterPort != "7000" {
				t.Errorf("%s gave %+v, %v", sound, c, err)
			}
		}
		var in control.Invitation
		malformed := json.Unmarshal(value, &in) != nil || len(in.Tries) == 0
		switch c, err := follow(value); {
		case malformed || errors.Is(err, ErrProtocol):
			if !errors.Is(err, ErrProtocol) || c.Token+c.MasterHost+c.MasterPort != "" {
				t.Errorf("what is no invitation gave %+v, %v", c, err)
			}
		case len(in.Tries) == 1:
			if err != nil || c.Token != in.Token || c.MasterHost != in.Tries[0] || c.MasterPort != in.Port {
				t.Errorf("%+v gave %+v, %v", in, c, err)
			}
		case err == nil:
			t.Errorf("it took %q, which has not answered", c.MasterHost)
		}
	})
}
