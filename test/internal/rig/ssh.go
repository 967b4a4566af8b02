package rig

// StartSSH lets the users and root log in to both nodes with OpenSSH. The hosts share one loopback,
// so each node has a port. Each of pam is a line for the end of sshd's account stack.
func (r *Rig) StartSSH(pam ...string) {
	r.Admin(r.Login, "ssh-keygen -qt ed25519 -N '' -f /cluster/key")
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, `set -e; for user in alice root; do install -Dm 600 -o $user /cluster/key /etc/ssh/key.$user; done
			printf '%s\n' 'Host n1' 'Port 2201' 'Host n2' 'Port 2202' 'Host *' 'IdentityFile /etc/ssh/key.%u' 'BatchMode yes' \
				'StrictHostKeyChecking no' 'UserKnownHostsFile /dev/null' 'LogLevel ERROR' >/etc/ssh/ssh_config`)
	}
	for _, node := range r.Nodes() {
		script := "set -e; mkdir /run/sshd; install -m 644 /cluster/key.pub /etc/ssh/keys; echo 'alice:*:19000:0:::::' >>/etc/shadow\n"
		for _, line := range pam {
			script += "echo '" + line + "' >>/etc/pam.d/sshd\n"
		}
		r.Admin(node, script+"/usr/sbin/sshd -o ListenAddress=127.0.0.1:220"+node.Name[1:]+" -o AuthorizedKeysFile=/etc/ssh/keys")
	}
}
