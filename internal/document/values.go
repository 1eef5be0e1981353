package document

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// scalar reads the text of a value as it was typed, so that 007 and 1.10 stay what they are.
func scalar(read func(v Value, text string) error) func(Value) error { return scalarOf(MaxName, read) }

func scalarOf(most int, read func(v Value, text string) error) func(Value) error {
	return func(v Value) error {
		if v.shape != single && v.shape != null {
			return v.Errorf("expected a single value")
		}
		if len(v.text) > most {
			return v.Errorf("it is longer than %d KiB", most>>10)
		}
		return read(v, strings.TrimSpace(v.text))
	}
}

// Text reads text that is not empty.
func Text[T ~string](to *T) func(Value) error {
	return scalar(func(v Value, s string) error {
		if s == "" {
			return v.Errorf("it is empty")
		}
		*to = T(s)
		return nil
	})
}

// Optional reads text that may be empty.
func Optional[T ~string](to *T) func(Value) error {
	return scalar(func(v Value, s string) error {
		if v.shape != null {
			*to = T(s)
		}
		return nil
	})
}

// Verbatim reads a message, with the blanks around it.
func Verbatim(to *string) func(Value) error {
	return scalarOf(maxText, func(v Value, _ string) error {
		*to = v.text
		return nil
	})
}

// Texts reads a list of texts.
func Texts[T ~string](to *[]T) func(Value) error {
	return func(v Value) error {
		*to = nil
		return v.Each(func(v Value) error {
			*to = append(*to, "")
			return Text(&(*to)[len(*to)-1])(v)
		})
	}
}

// OneOf reads one of some words, in any letter case.
func OneOf[T ~string](to *T, words ...T) func(Value) error {
	return scalar(func(v Value, s string) error {
		for _, word := range words {
			if sameWord(s, string(word)) { // raft itself prints "Nonvoter"
				*to = word
				return nil
			}
		}
		return v.Errorf("%q is none of %s", s, words)
	})
}

// Boolean reads true or false, yes or no, on or off.
func Boolean(to *bool) func(Value) error {
	return scalar(func(v Value, s string) error {
		switch strings.ToLower(s) {
		case "true", "yes", "on":
			*to = true
		case "false", "no", "off":
			*to = false
		default:
			return v.Errorf("%q is neither true nor false", s)
		}
		return nil
	})
}

// Negated reads a Boolean, and stores the reverse.
func Negated(to *bool) func(Value) error {
	return func(v Value) error {
		err := Boolean(to)(v)
		*to = !*to
		return err
	}
}

// Integer reads a whole number.
func Integer(to *int) func(Value) error {
	return scalar(func(v Value, s string) (err error) {
		*to, err = strconv.Atoi(strings.TrimSuffix(s, ".0"))
		if err != nil {
			return v.Errorf("%q is no whole number", s)
		}
		return nil
	})
}

// Natural reads a whole number of 0 or more.
func Natural(to *uint64) func(Value) error {
	return scalar(func(v Value, s string) (err error) {
		*to, err = strconv.ParseUint(strings.TrimSuffix(s, ".0"), 10, 64)
		if err != nil {
			return v.Errorf("%q is no whole number of 0 or more", s)
		}
		return nil
	})
}

// Positive reads a number above 0.
func Positive(to *float64) func(Value) error {
	return scalar(func(v Value, s string) (err error) {
		*to, err = strconv.ParseFloat(s, 64)
		if err != nil || !(*to > 0) || math.IsInf(*to, 0) {
			return v.Errorf("%q is no number above 0, such as 2 or 1.5", s)
		}
		return nil
	})
}

// Duration reads a time of 0 or more, with its unit.
func Duration(to *time.Duration) func(Value) error {
	return scalar(func(v Value, s string) (err error) {
		*to, err = ParseDuration(s)
		if err == nil && *to >= 0 {
			return nil
		}
		if _, notNumber := strconv.ParseFloat(s, 64); notNumber == nil {
			return v.Errorf("the duration %s has no unit; write %[1]ss for seconds", s)
		}
		if err == nil {
			return v.Errorf("the duration %s is negative", s)
		}
		return v.Errorf("%q is no duration, such as 500ms, 30s, 5m, 1h30m or 1d", s)
	})
}

var days = regexp.MustCompile(`^(\d{1,9}(?:\.\d{1,9})?)d(\d.*)?$`)

// ParseDuration is time.ParseDuration with days of 24 hours, as in 1d or 1d12h.
func ParseDuration(text string) (time.Duration, error) {
	if m := days.FindStringSubmatch(text); m != nil {
		if d, err := time.ParseDuration(strings.Repeat(m[1]+"h", 24) + m[2]); err == nil { // a sum, so that it finds an overflow
			return d, nil
		}
	}
	return time.ParseDuration(text)
}

// Tags reads a map of texts.
func Tags(to *map[string]string) func(Value) error {
	return func(v Value) error {
		*to = map[string]string{}
		return v.Pairs(func(key string, v Value) error {
			return scalarOf(maxText, func(v Value, tag string) error {
				(*to)[key] = tag
				if v.shape == null {
					(*to)[key] = ""
				}
				return nil
			})(v)
		})
	}
}
