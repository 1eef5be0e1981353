// Package docs has the tests that keep the manual true to the code.
package docs
