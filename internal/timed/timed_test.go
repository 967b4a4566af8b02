package timed

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

var errLate = errors.New("late")

func TestWorkThatHangsEndsWithTheLimitsCause(t *testing.T) {
	_, err := Run(time.Millisecond, errLate, func() (int, error) { select {} })
	assert.Equal(t, errLate, err)
}

func TestResultThatIsThereBeatsALimitThatHasPassed(t *testing.T) {
	call := Start(func() (int, error) { return 7, nil })
	_, _ = call.Wait(context.Background())
	ctx, stop := Limit(time.Hour, errLate)
	stop()
	for range 100 {
		result, err := call.Wait(ctx)
		assert.NoError(t, err)
		assert.Equal(t, 7, result)
	}
}

func TestLeftCountsDownToNothing(t *testing.T) {
	ctx, stop := Limit(time.Hour, errLate)
	defer stop()
	assert.Greater(t, Left(ctx), 59*time.Minute)
	ctx, stop = Limit(time.Millisecond, errLate)
	defer stop()
	<-ctx.Done()
	assert.Zero(t, Left(ctx))
}
