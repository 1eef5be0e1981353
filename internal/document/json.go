package document

import (
	"bytes"
	"encoding/json"
	"fmt"

	"go.yaml.in/yaml/v3"
)

// jsonReader turns valid JSON into YAML nodes. The YAML parser would refuse some of what JSON
// writers produce, such as \/ and the pairs of \u escapes that stand for an emoji.
type jsonReader struct {
	*json.Decoder
	data   []byte
	offset int64
	line   int
}

func readJSON(data []byte) *yaml.Node {
	r := jsonReader{Decoder: json.NewDecoder(bytes.NewReader(data)), data: data, line: 1}
	r.UseNumber()
	return r.node()
}

func (r *jsonReader) node() *yaml.Node {
	token, _ := r.Token() // the data is valid
	r.line += bytes.Count(r.data[r.offset:r.InputOffset()], []byte("\n"))
	r.offset = r.InputOffset()

	n := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Line: r.line}
	switch token {
	case nil:
		n.Tag, n.Value = "!!null", "null"
		return n
	case json.Delim('{'):
		n.Kind, n.Tag = yaml.MappingNode, "!!map"
	case json.Delim('['):
		n.Kind, n.Tag = yaml.SequenceNode, "!!seq"
	default:
		n.Value = fmt.Sprint(token)
		return n
	}
	for r.More() {
		n.Content = append(n.Content, r.node())
	}
	_, _ = r.Token() // the closing bracket
	return n
}
