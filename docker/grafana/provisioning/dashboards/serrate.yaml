apiVersion: 1
providers:
  - name: serrate
    type: file
    options:
      path: /etc/grafana/dashboards
