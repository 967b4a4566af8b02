package reconcile

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/nvml/mock"
)

// newReconciler returns that of a node with default=prohibited and two exclusive GPUs. The driver lists /dev/nvidia1 first.
func newReconciler(t *testing.T) (*Reconciler, *mock.Driver) {
	root, driver := t.TempDir(), mock.New(1, 0)
	require.NoError(t, os.Mkdir(root+"/run", 0o755))
	store := &claims.Store{Dir: rundir.Under(root)}
	require.NoError(t, store.Dir.Create())
	cards := func() inventory.Inventory { return inventory.Inventory{Own: inventory.Access{Usable: []int{0, 1}}} }
	return &Reconciler{store, &inventory.Lookup{Driver: driver}, cards, "prohibited", func(string) {}}, driver
}

var onIdleNode = Occasion{Resets: true, Retests: true, MayTighten: Always}

func TestResetThatMustWaitStaysPending(t *testing.T) {
	r, driver := newReconciler(t)
	require.NoError(t, r.Store.SetPending(0, 1, nil))
	outcome, err := r.PutBack(0, Occasion{Resets: true, MayTighten: Never})
	require.NoError(t, err)
	assert.Equal(t, []nvidia.Mode{nvidia.Exclusive, nvidia.Prohibited}, []nvidia.Mode{driver.Peek(0), outcome.Later})
	assert.Equal(t, []int{0}, r.Store.PendingDevices())
}

func TestRecordedIndexSparesTheOtherGPUs(t *testing.T) {
	r, driver := newReconciler(t)
	require.NoError(t, r.Store.SetPending(0, 1, nil))
	driver.Fault = func(method string, device int) error {
		assert.NotEqual(t, 1, device, method)
		return nil
	}
	_, err := r.PutBack(0, onIdleNode)
	require.NoError(t, err)
	assert.Equal(t, nvidia.Prohibited, driver.Peek(0))
}

func TestRecordShowsAChangeThatHangsOrFailsEvenWithoutAClaim(t *testing.T) {
	r, driver := newReconciler(t)
	failure := func() string {
		record, err := r.Store.Load(0)
		require.NoError(t, err)
		return record.Failure
	}
	driver.Fault = func(method string, _ int) error {
		if method != "SetMode" {
			return nil
		}
		assert.Equal(t, "a change has not finished", failure())
		return assert.AnError
	}
	_, err := r.PutBack(0, onIdleNode)
	require.Error(t, err)
	assert.Equal(t, assert.AnError.Error(), failure())

	// The site withdraws the default that the GPU has refused.
	driver.Fault, r.Default = nil, config.Previous
	_, err = r.PutBack(0, onIdleNode)
	require.NoError(t, err)
	assert.Equal(t, nvidia.Exclusive, driver.Peek(0))
	assert.NoFileExists(t, r.Store.RecordPath(0))
}
