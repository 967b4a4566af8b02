package slurmconf

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

var (
	errSyntax   = errors.New("it is no hostlist")
	errTooMany  = LimitError(fmt.Sprintf("a hostlist is over the limit of %d names", MaxNames))
	errLongName = LimitError(fmt.Sprintf("a name in a hostlist is over the limit of %d bytes", maxNameLength))
)

// Expand turns Slurm's "a[1-2,05],b" into a1, a2, a05 and b.
func Expand(list string) (names []string, err error) {
	partial := []string{""}
	for list += ","; list != ""; {
		end := strings.IndexAny(list, "[],")
		text, mark, numbers := list[:end], list[end], []string{""}
		if list = list[end+1:]; mark == '[' {
			var ranges string
			ranges, list, _ = strings.Cut(list, "]")
			if numbers, err = expandRanges(ranges); err != nil {
				return nil, err
			}
		}
		if mark == ']' {
			return nil, errSyntax
		}
		if len(names)+len(partial)*len(numbers) > MaxNames {
			return nil, errTooMany
		}
		longer := make([]string, len(partial)*len(numbers))
		for i := range longer {
			if longer[i] = partial[i/len(numbers)] + text + numbers[i%len(numbers)]; len(longer[i]) > maxNameLength {
				return nil, errLongName
			}
		}
		if partial = longer; mark == ',' {
			names, partial = append(names, partial...), []string{""}
		}
	}
	return names, nil
}

func expandRanges(ranges string) (numbers []string, err error) {
	for span := range strings.SplitSeq(ranges, ",") {
		ends := strings.SplitN(span, "-", 2)
		low, lowErr := strconv.ParseUint(ends[0], 10, 63)
		high, highErr := strconv.ParseUint(ends[len(ends)-1], 10, 63)
		switch {
		case lowErr != nil || highErr != nil || high < low:
			return nil, errSyntax
		case uint64(len(numbers))+high-low >= MaxNames:
			return nil, errTooMany
		case len(ends[0]) > maxNameLength:
			return nil, errLongName
		}
		for n := low; n <= high; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(ends[0]), n))
		}
	}
	return numbers, nil
}
