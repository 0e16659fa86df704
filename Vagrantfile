# Two machines on a private network, each with a soft-RoCE device. docs/rigs.md has the commands.
Vagrant.configure("2") do |config|
  config.vm.box = "debian/bookworm64"
  config.vm.synced_folder ".", "/vagrant", type: "rsync"

  %w[libvirt virtualbox].each do |name|
    config.vm.provider name do |provider|
      provider.cpus = 2
      provider.memory = 2048
    end
  end

  2.times do |index|
    address = "192.168.56.#{10 + index}"
    config.vm.define "node#{index}" do |node|
      node.vm.hostname = "node#{index}"
      node.vm.network "private_network", ip: address
      node.vm.provision "shell", path: "rig/provision.sh", args: [address], run: "always"
    end
  end
end
