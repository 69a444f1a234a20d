name: demo
