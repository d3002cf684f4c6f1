<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
         xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
         xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>org.flashattn</groupId>
    <artifactId>flashattn-parent</artifactId>
    <version>0.1.0-SNAPSHOT</version>
  </parent>

  <artifactId>flashattn-platform</artifactId>

  <name>flashattn platform</name>
  <description>The one dependency: the Java API with the native libraries of every back end</description>

  <properties>
    <classifier.linux-x86_64-sm80>linux-x86_64-sm80</classifier.linux-x86_64-sm80>
    <classifier.linux-x86_64-sm90>linux-x86_64-sm90</classifier.linux-x86_64-sm90>
    <classifier.linux-x86_64-rocm>linux-x86_64-rocm</classifier.linux-x86_64-rocm>
    <classifier.linux-arm64-sm90>linux-arm64-sm90</classifier.linux-arm64-sm90>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn-platform-cpu</artifactId>
      <version>${project.version}</version>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>${classifier.linux-x86_64-sm80}</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>${classifier.linux-x86_64-sm90}</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>${classifier.linux-x86_64-rocm}</classifier>
    </dependency>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn</artifactId>
      <version>${project.version}</version>
      <classifier>${classifier.linux-arm64-sm90}</classifier>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <!-- The descriptor is compiled against jars, which earlier phases do not make. -->
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <executions>
          <execution>
            <id>default-compile</id>
            <phase>prepare-package</phase>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <!-- A profile cannot remove a dependency, so every plug-in becomes this system's CPU jar. The
         profiles after this one then restore the system's own plug-ins. -->
    <profile>
      <id>one-platform</id>
      <activation>
        <property>
          <name>javacpp.platform</name>
        </property>
      </activation>
      <properties>
        <classifier.linux-x86_64-sm80>${javacpp.platform}</classifier.linux-x86_64-sm80>
        <classifier.linux-x86_64-sm90>${javacpp.platform}</classifier.linux-x86_64-sm90>
        <classifier.linux-x86_64-rocm>${javacpp.platform}</classifier.linux-x86_64-rocm>
        <classifier.linux-arm64-sm90>${javacpp.platform}</classifier.linux-arm64-sm90>
      </properties>
    </profile>
    <profile>
      <id>linux-x86_64</id>
      <activation>
        <property>
          <name>javacpp.platform</name>
          <value>linux-x86_64</value>
        </property>
      </activation>
      <properties>
        <classifier.linux-x86_64-sm80>linux-x86_64-sm80</classifier.linux-x86_64-sm80>
        <classifier.linux-x86_64-sm90>linux-x86_64-sm90</classifier.linux-x86_64-sm90>
        <classifier.linux-x86_64-rocm>linux-x86_64-rocm</classifier.linux-x86_64-rocm>
      </properties>
    </profile>
    <profile>
      <id>linux-arm64</id>
      <activation>
        <property>
          <name>javacpp.platform</name>
          <value>linux-arm64</value>
        </property>
      </activation>
      <properties>
        <classifier.linux-arm64-sm90>linux-arm64-sm90</classifier.linux-arm64-sm90>
      </properties>
    </profile>
  </profiles>
</project>
